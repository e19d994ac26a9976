//! A model's state and compute buffers, and the step that advances them.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::runtime::failure;
use crate::{BufferType, Embedder, Model, Result, Token, sys};

const PARTIAL: u32 = sys::LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheType {
    F16,
    Q8_0,
    Q4_0,
}

impl CacheType {
    pub(crate) fn raw(self) -> sys::ggml_type {
        match self {
            Self::F16 => sys::GGML_TYPE_F16,
            Self::Q8_0 => sys::GGML_TYPE_Q8_0,
            Self::Q4_0 => sys::GGML_TYPE_Q4_0,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ContextOptions {
    /// Tokens, shared by all sequences. The engine rounds it up to a multiple of 256.
    pub context: u32,
    pub sequences: u32,
    /// The most tokens that are computed at once, and the most in one step.
    pub batch: u32,
    pub step: u32,
    /// The most of those that want an output. Room for all their logits would be most of the
    /// compute buffer.
    pub outputs: u32,
    pub cache: CacheType,
    pub threads: u32,
}

/// What a model and its context take of one kind of memory.
#[derive(Clone, Copy, Debug)]
pub struct MemoryUse {
    pub buffer_type: BufferType,
    /// For a mapped file, the whole span from its first tensor of this kind to its last.
    pub weights: u64,
    pub state: u64,
    pub compute: u64,
}

/// The tokens of one step.
#[derive(Debug, Default)]
pub struct Batch {
    tokens: Vec<Token>,
    positions: Vec<i32>,
    sequences: Vec<i32>,
    wants_logits: Vec<i8>,
}

impl Batch {
    /// Returns the token's index, by which its logits are asked for.
    pub fn push(
        &mut self,
        token: Token,
        sequence: u32,
        position: usize,
        wants_logits: bool,
    ) -> usize {
        self.tokens.push(token);
        self.positions.push(position as i32);
        self.sequences.push(sequence as i32);
        self.wants_logits.push(wants_logits.into());
        self.tokens.len() - 1
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }
}

#[derive(Debug)]
pub struct Context {
    raw: NonNull<sys::llama_context>,
    model: Arc<Model>,
}

impl Context {
    pub fn new(model: &Arc<Model>, options: &ContextOptions) -> Result<Self> {
        let (cache, whole_inputs) = (options.cache.raw(), model.takes_whole_inputs());
        let pooling_type = match model.pooling() {
            // An encoder whose file does not say is pooled as most of its kind are.
            sys::LLAMA_POOLING_TYPE_UNSPECIFIED | sys::LLAMA_POOLING_TYPE_NONE if whole_inputs => {
                sys::LLAMA_POOLING_TYPE_MEAN
            }
            own => own,
        };
        let parameters = sys::llama_context_params {
            n_ctx: options.context,
            n_batch: options.step,
            n_ubatch: options.batch,
            n_seq_max: options.sequences,
            n_outputs_max: options.outputs,
            embeddings: whole_inputs,
            pooling_type,
            n_threads: options.threads as i32,
            n_threads_batch: options.threads as i32,
            type_k: cache,
            type_v: cache,
            kv_unified: true,
            swa_full: false,
            no_perf: true,
            abort_callback: Some(crate::progress::never_abort),
            // SAFETY: no arguments.
            ..unsafe { sys::llama_context_default_params() }
        };
        // SAFETY: the context keeps the model alive.
        let raw = unsafe { sys::llama_init_from_model(model.raw(), parameters) };
        let raw = NonNull::new(raw).ok_or_else(|| failure("cannot make the model's context"))?;
        Ok(Self {
            raw,
            model: model.clone(),
        })
    }

    pub fn raw(&self) -> *mut sys::llama_context {
        self.raw.as_ptr()
    }

    pub fn memory_use(&self) -> Vec<MemoryUse> {
        unsafe extern "C" fn push(
            list: *mut c_void,
            raw: sys::ggml_backend_buffer_type_t,
            weights: usize,
            state: usize,
            compute: usize,
        ) {
            // SAFETY: `list` is the address of the vector below, and the model uses this type.
            unsafe {
                (*list.cast::<Vec<MemoryUse>>()).push(MemoryUse {
                    buffer_type: BufferType::from_raw(raw),
                    weights: weights as u64,
                    state: state as u64,
                    compute: compute as u64,
                })
            }
        }
        let mut uses: Vec<MemoryUse> = Vec::new();
        // SAFETY: the context is live, and the vector outlives the call.
        unsafe { sys::berth_each_memory_use(self.raw(), Some(push), (&raw mut uses).cast()) };
        uses
    }

    /// Runs one step and waits until every device has finished it.
    pub fn step(&mut self, mut batch: Batch) -> Result<()> {
        let mut counts = vec![1; batch.len()];
        let mut sequences: Vec<*mut i32> =
            batch.sequences.iter_mut().map(std::ptr::from_mut).collect();
        let raw = sys::llama_batch {
            n_tokens: batch.len() as i32,
            token: batch.tokens.as_mut_ptr(),
            embd: std::ptr::null_mut(),
            pos: batch.positions.as_mut_ptr(),
            n_seq_id: counts.as_mut_ptr(),
            seq_id: sequences.as_mut_ptr(),
            logits: batch.wants_logits.as_mut_ptr(),
        };
        // SAFETY: every array has `n_tokens` entries and outlives the call; the engine checks their values.
        let status = unsafe {
            let status = sys::llama_decode(self.raw(), raw);
            sys::llama_synchronize(self.raw());
            status
        };
        match status {
            0 => Ok(()),
            1 => Err(failure("the context has no room for this step")),
            _ => Err(failure("the engine failed in a step")),
        }
    }

    /// Runs a step in which every token wants logits, for the sake of [`Self::embedding`].
    pub fn embed(&mut self, batch: Batch) -> Result<()> {
        // SAFETY: the context is live.
        let set = |raw, wanted| unsafe { sys::llama_set_embeddings(raw, wanted) };
        set(self.raw(), true);
        let outcome = self.step(batch);
        set(self.raw(), self.model.takes_whole_inputs());
        outcome
    }

    /// The embedding of a sequence whose last token was at `index` of the last [`Self::embed`].
    pub fn embedding(&self, sequence: u32, index: usize) -> Option<&[f32]> {
        if self.model.embedder() == Embedder::Score {
            return None;
        }
        // SAFETY: but for a score, the engine returns null or as many values as the model's width,
        // which only the next step overwrites, and that needs `&mut self`.
        unsafe {
            let first = match sys::llama_pooling_type(self.raw()) {
                sys::LLAMA_POOLING_TYPE_NONE => {
                    sys::llama_get_embeddings_ith(self.raw(), index as i32)
                }
                _ => sys::llama_get_embeddings_seq(self.raw(), sequence as i32),
            };
            Some(std::slice::from_raw_parts(
                NonNull::new(first)?.as_ptr(),
                self.model.embedding_width(),
            ))
        }
    }

    /// The logits after the token at `index` of the last step, if it asked for them.
    pub fn logits(&self, index: usize) -> Option<&[f32]> {
        // SAFETY: the engine returns null or one value for each token of the vocabulary, which
        // only the next step overwrites, and that needs `&mut self`.
        unsafe {
            let first = NonNull::new(sys::llama_get_logits_ith(self.raw(), index as i32))?;
            Some(std::slice::from_raw_parts(
                first.as_ptr(),
                self.model.vocab().size(),
            ))
        }
    }

    /// The position of the earliest token to which a sequence's state can go back: the start of a
    /// sliding window's cache, or the last token of a recurrent state. `None` for an empty one.
    pub fn oldest_position(&self, sequence: u32) -> Option<usize> {
        // SAFETY: the context is live, and the call accepts the null memory of a model without state.
        let oldest = unsafe {
            sys::llama_memory_seq_pos_min(sys::llama_get_memory(self.raw()), sequence as i32)
        };
        oldest.try_into().ok()
    }

    /// Lets the empty sequence `to` share all of `from`.
    pub fn copy_sequence(&mut self, from: u32, to: u32) {
        // SAFETY: the context is live, and the engine checks the sequences.
        unsafe {
            sys::llama_memory_seq_cp(
                sys::llama_get_memory(self.raw()),
                from as i32,
                to as i32,
                -1,
                -1,
            );
            sys::berth_finish_copies(self.raw());
        }
    }

    /// The size of [`Self::partial_state`].
    pub fn partial_state_bytes(&self, sequence: u32) -> usize {
        // SAFETY: the context is live.
        unsafe { sys::llama_state_seq_get_size_ext(self.raw(), sequence as i32, PARTIAL) }
    }

    /// A sequence's recurrent state and sliding window, without its full attention.
    pub fn partial_state(&self, sequence: u32) -> Option<Vec<u8>> {
        let mut state = vec![0; self.partial_state_bytes(sequence)];
        // SAFETY: the context is live, and the engine writes no more than the given size.
        let written = unsafe {
            sys::llama_state_seq_get_data_ext(
                self.raw(),
                state.as_mut_ptr(),
                state.len(),
                sequence as i32,
                PARTIAL,
            )
        };
        (written > 0 && written == state.len()).then_some(state)
    }

    /// False if the engine has no room for it.
    pub fn set_partial_state(&mut self, sequence: u32, state: &[u8]) -> bool {
        // SAFETY: the context is live, and the engine reads no more than the given size.
        unsafe {
            sys::llama_state_seq_set_data_ext(
                self.raw(),
                state.as_ptr(),
                state.len(),
                sequence as i32,
                PARTIAL,
            ) > 0
        }
    }

    /// Forgets a sequence's tokens from this position on. False if it cannot, which it always can from 0.
    pub fn remove_from(&mut self, sequence: u32, position: usize) -> bool {
        let from = if position == 0 { -1 } else { position as i32 };
        // SAFETY: as above.
        unsafe {
            sys::llama_memory_seq_rm(sys::llama_get_memory(self.raw()), sequence as i32, from, -1)
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: we own the context.
        unsafe { sys::llama_free(self.raw()) }
    }
}
