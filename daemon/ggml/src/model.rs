//! A model's weights, loaded onto devices or only laid out.

use std::ffi::{CString, c_char, c_void};
use std::marker::PhantomData;
use std::path::Path;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use crate::runtime::{failure, init_log};
use crate::{BufferType, Device, Error, Result, Tensor, Vocab, Weight, c_path, init, owned, sys};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LoadMode {
    /// Host weights stay in the file's mapping.
    #[default]
    Map,
    /// Host weights are copied into memory.
    Copy,
    /// Nothing is read or allocated; only sizes can be asked for.
    DryRun,
}

#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    /// Lets a step's batches follow each other through the devices. It takes no override.
    pub pipelined: bool,
    /// Each device with the number of layers that it runs, in order. The output counts as one
    /// more layer. The first layers, as far as these leave any, run on the host.
    pub devices: Vec<(Device, u32)>,
    /// Regular expressions over tensor names, each with the memory that its tensors go to.
    pub overrides: Vec<(String, BufferType)>,
    pub mode: LoadMode,
    /// Lets the CPU back end copy host weights into a layout that it reads faster.
    pub repack: bool,
    /// Builds no tokenizer, which is most of a dry run's time. Such a model takes no text.
    pub blank_vocabulary: Option<BlankVocabulary>,
}

/// What the engine needs to know of a vocabulary to lay a model out.
#[derive(Clone, Debug)]
pub struct BlankVocabulary {
    pub architecture: String,
    pub tokens: u32,
}

impl BlankVocabulary {
    fn overrides(&self) -> [sys::llama_model_kv_override; 2] {
        let [mut kind, mut size] = [sys::llama_model_kv_override::default(); 2];
        kind.key = c_array("tokenizer.ggml.model");
        kind.tag = sys::LLAMA_KV_OVERRIDE_TYPE_STR;
        kind.__bindgen_anon_1.val_str = c_array("none");
        size.key = c_array(&format!("{}.vocab_size", self.architecture));
        size.tag = sys::LLAMA_KV_OVERRIDE_TYPE_INT;
        size.__bindgen_anon_1.val_i64 = self.tokens.into();
        [kind, size]
    }
}

/// Cuts a text that is too long.
fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    for (to, byte) in array[..N - 1].iter_mut().zip(text.bytes()) {
        *to = byte as c_char;
    }
    array
}

/// How a model turns an input into one embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Embedder {
    /// From the state of its last token, so an input is read in steps like any prompt.
    LastToken,
    /// From all its tokens, which have to be in one step. Such a model writes no text.
    WholeInput,
    /// As `WholeInput`, but the result is a reranker's score.
    Score,
}

#[derive(Debug)]
pub struct Model(NonNull<sys::llama_model>);

// SAFETY: a loaded model is immutable, llama.cpp shares one between threads and contexts, and every
// device of berth's own is `Sync`.
unsafe impl Send for Model {}
// SAFETY: as above.
unsafe impl Sync for Model {}

impl Model {
    /// `path` is the first shard. `progress` gets the fraction loaded, from 0 to 1.
    pub fn load(
        path: &Path,
        options: &ModelOptions,
        mut progress: &mut dyn FnMut(f32),
    ) -> Result<Arc<Self>> {
        unsafe extern "C" fn report(fraction: f32, user: *mut c_void) -> bool {
            // SAFETY: `user` is the address of `progress` below, which outlives the load.
            unsafe { (*user.cast::<&mut dyn FnMut(f32)>())(fraction) };
            true
        }

        init();
        let mut devices: Vec<_> = options
            .devices
            .iter()
            .map(|(device, _)| device.raw())
            .chain([null_mut()])
            .collect();
        let mut split: Vec<f32> = options
            .devices
            .iter()
            .map(|&(_, layers)| layers as f32)
            .collect();
        // SAFETY: no arguments.
        let most_devices = unsafe { sys::llama_max_devices() };
        // The CPU takes one of the places in ggml's scheduler.
        if split.len() >= most_devices {
            return Err(Error(format!(
                "the engine takes at most {} devices for one model",
                most_devices - 1
            )));
        }
        split.resize(most_devices, 0.0);

        // Any override, even one that matches nothing, turns pipeline parallelism off. It would
        // multiply the inputs' buffers, and gains nothing when a step is a single batch.
        let never = ("^$".to_owned(), Device::cpu()?.buffer_type());
        let patterns: Vec<_> = (options
            .overrides
            .iter()
            .chain((!options.pipelined).then_some(&never)))
        .map(|(pattern, to)| (CString::new(pattern.as_str()).unwrap_or_default(), to.raw()))
        .collect();
        let overrides: Vec<_> = (patterns.iter())
            .map(|(pattern, buft)| sys::llama_model_tensor_buft_override {
                pattern: pattern.as_ptr(),
                buft: *buft,
            })
            .chain([Default::default()])
            .collect();

        let header_overrides: Vec<_> = (options.blank_vocabulary.iter())
            .flat_map(BlankVocabulary::overrides)
            .chain([Default::default()])
            .collect();

        let parameters = sys::llama_model_params {
            kv_overrides: header_overrides.as_ptr(),
            devices: devices.as_mut_ptr(),
            tensor_buft_overrides: overrides.as_ptr(),
            n_gpu_layers: options
                .devices
                .iter()
                .map(|&(_, layers)| layers as i32)
                .sum(),
            tensor_split: split.as_ptr(),
            // On AUTO, an integrated GPU would turn mapping and lazy tables off.
            load_mode: match options.mode {
                LoadMode::Map => sys::LLAMA_LOAD_MODE_MMAP,
                LoadMode::Copy | LoadMode::DryRun => sys::LLAMA_LOAD_MODE_NONE,
            },
            lazy_mode: sys::LLAMA_LAZY_MODE_ON,
            no_alloc: options.mode == LoadMode::DryRun,
            use_extra_bufts: options.repack,
            // Keeps weights out of a GPU's page-locked memory, which no lease would cover.
            no_host: true,
            progress_callback: Some(report),
            progress_callback_user_data: (&raw mut progress).cast(),
            // SAFETY: no arguments.
            ..unsafe { sys::llama_model_default_params() }
        };
        // SAFETY: every pointer in `parameters` outlives the call, and the lists end as it expects.
        unsafe { Self::from_file(path, parameters) }.map(Arc::new)
    }

    /// Only the file's tokenizer and chat template. Fails where a load would fail on those.
    pub fn load_tokenizer(path: &Path) -> Result<Self> {
        init_log();
        let mut no_devices = [null_mut()];
        // SAFETY: the list of devices outlives the call, and ends as it expects.
        unsafe {
            let parameters = sys::llama_model_params {
                devices: no_devices.as_mut_ptr(),
                vocab_only: true,
                ..sys::llama_model_default_params()
            };
            Self::from_file(path, parameters)
        }
    }

    /// # Safety
    /// The pointers in `parameters` are valid as llama.h describes them.
    unsafe fn from_file(path: &Path, parameters: sys::llama_model_params) -> Result<Self> {
        let file = c_path(path)?;
        // SAFETY: a C string, and the caller's promise.
        let raw = unsafe { sys::llama_model_load_from_file(file.as_ptr(), parameters) };
        let model = NonNull::new(raw)
            .ok_or_else(|| failure(format_args!("cannot load {}", path.display())))?;
        Ok(Self(model))
    }

    pub fn raw(&self) -> *mut sys::llama_model {
        self.0.as_ptr()
    }

    pub fn vocab(&self) -> Vocab<'_> {
        // SAFETY: the model owns its vocabulary.
        unsafe { Vocab::of(self.raw()) }
    }

    /// The layers that a split counts, before the output: prediction heads are among them.
    pub fn placed_layers(&self) -> u32 {
        let raw = self.raw();
        // SAFETY: the model is live.
        unsafe { (sys::llama_model_n_layer(raw) + sys::llama_model_n_layer_nextn(raw)) as u32 }
    }

    /// The context that it was trained for.
    pub fn trained_context(&self) -> u32 {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_n_ctx_train(self.raw()) as u32 }
    }

    pub fn has_recurrent_state(&self) -> bool {
        // SAFETY: the model is live.
        unsafe {
            sys::llama_model_is_recurrent(self.raw()) || sys::llama_model_is_hybrid(self.raw())
        }
    }

    /// The attention window of its sliding-window layers, or 0.
    pub fn window(&self) -> u32 {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_n_swa(self.raw()) as u32 }
    }

    pub(crate) fn pooling(&self) -> sys::llama_pooling_type {
        // SAFETY: the model is live.
        unsafe { sys::berth_pooling(self.raw()) }
    }

    pub fn embedder(&self) -> Embedder {
        // SAFETY: the model is live.
        let causal = unsafe { sys::berth_is_causal(self.raw()) };
        match self.pooling() {
            sys::LLAMA_POOLING_TYPE_RANK => Embedder::Score,
            sys::LLAMA_POOLING_TYPE_MEAN | sys::LLAMA_POOLING_TYPE_CLS => Embedder::WholeInput,
            _ if causal => Embedder::LastToken,
            _ => Embedder::WholeInput,
        }
    }

    pub fn takes_whole_inputs(&self) -> bool {
        self.embedder() != Embedder::LastToken
    }

    /// How many values an embedding has.
    pub fn embedding_width(&self) -> usize {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_n_embd_out(self.raw()) as usize }
    }

    /// The room that a step keeps for each token with an output: logits, even where the model has
    /// none to give, and an embedding.
    pub fn output_bytes(&self) -> u64 {
        ((self.vocab().size() + self.embedding_width()) * size_of::<f32>()) as u64
    }

    /// A value of the file's header, as text. Long values are cut.
    pub fn metadata(&self, key: &str) -> Option<String> {
        let key = CString::new(key).ok()?;
        let mut value = [0; 256];
        // SAFETY: the engine writes a C string of at most the given size.
        unsafe {
            let length = sys::llama_model_meta_val_str(
                self.raw(),
                key.as_ptr(),
                value.as_mut_ptr(),
                value.len(),
            );
            (length >= 0).then(|| owned(value.as_ptr()))
        }
    }

    /// Every tensor that the engine uses. One that it keeps in two places is listed twice.
    pub fn weights(&self) -> Vec<Weight<'_>> {
        unsafe extern "C" fn push(list: *mut c_void, raw: *mut sys::ggml_tensor) {
            // SAFETY: `list` is the address of the vector below, which borrows the tensor's model.
            unsafe {
                let weight = Tensor::from_raw(raw).map(|tensor| Weight(tensor, PhantomData));
                (*list.cast::<Vec<Weight>>()).extend(weight)
            }
        }
        let mut weights: Vec<Weight> = Vec::new();
        // SAFETY: the model is live, and the vector outlives the call.
        unsafe { sys::berth_each_tensor(self.raw(), Some(push), (&raw mut weights).cast()) };
        weights
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: we own the model, and each context keeps it alive.
        unsafe { sys::llama_model_free(self.raw()) }
    }
}
