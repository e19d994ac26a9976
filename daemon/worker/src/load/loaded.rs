//! A model that can run steps: the one owner of its parts' weights, the executor and the contexts.

use std::sync::Arc;

use berth_experts::{Executor, ExecutorOptions, PinInbox};
use berth_ggml::{Batch, Context, Embedder, LoadMode, Model};
use berth_pin::Backing;
use berth_plan::Usage;
use berth_protocol::{Load, ModelParts};
use berth_scheduler::{Memory, Output, StepKind};

use super::file_guard::FileGuard;
use super::options::{header_max, memory_kind};
use super::part::ModelPart;
use super::usage;
use crate::Error;
use crate::cores::{cores, cores_beside_gpu};
use crate::wire::ModelFacts;

/// The engine's fraction of the progress bar; the executor has the rest.
const ENGINE_FRACTION: f32 = 0.7;

pub struct LoadedModel {
    executor: Executor,
    context: Context,
    main: ModelPart,
    guard: FileGuard,
    takes_checkpoints: bool,
}

impl LoadedModel {
    /// `progress` gets the fraction loaded, from 0 to 1.
    pub fn load(
        load: &Load,
        pin_inbox: PinInbox,
        progress: &mut dyn FnMut(f32),
    ) -> Result<Self, Error> {
        let (spec, ModelParts { main }) = (&load.spec, &load.spec.parts);
        let threads =
            spec.threads
                .unwrap_or_else(|| match load.placement.shares_layers_with_gpu() {
                    true => cores_beside_gpu(),
                    false => cores(),
                });
        let (mode, backing) = match spec.settings.mmap {
            true => (LoadMode::Map, Backing::File),
            false => (LoadMode::Copy, Backing::Anonymous),
        };
        let of_engine = &mut |fraction| progress(fraction * ENGINE_FRACTION);
        let main = ModelPart::load(main, &load.placement, mode, spec.kernels, of_engine)?;
        let (context, key) = (main.context(threads)?, main.files.content_key()?);
        let options = ExecutorOptions {
            devices: main.placed_devices(),
            threads,
            host_scratch: load.placement.host_scratch,
            experts_used: header_max(&main.files, "expert_used_count"),
            backing,
            engine_pins: usage::engine_pins(&main, &context),
            pinnable_experts: load.placement.pinnable_experts,
            pin_inbox,
            heat_file: (load.heat_dir.as_ref()).map(|folder| folder.join(format!("{key}.json"))),
        };
        let of_executor =
            &mut |fraction| progress(ENGINE_FRACTION + fraction * (1.0 - ENGINE_FRACTION));
        Ok(Self {
            executor: Executor::start(main.adapters, &main.model, options, of_executor)?,
            context,
            guard: match spec.settings.mmap {
                true => FileGuard::new(&main.files)?,
                false => FileGuard::default(),
            },
            takes_checkpoints: load
                .placement
                .shape
                .takes_checkpoints(memory_kind(&main.model)),
            main,
        })
    }

    /// The main part's, for its tokenizer and its template.
    pub fn weights(&self) -> &Arc<Model> {
        &self.main.model
    }

    pub(crate) fn facts(&self) -> ModelFacts {
        let (model, files, context) = (
            &self.main.model,
            &self.main.files,
            self.main.placement.shape.context,
        );
        let has_classifier = ["cls.weight", "cls.output.weight"]
            .iter()
            .any(|name| files.tensor(name).is_some());
        let ranks = model.embedder() == Embedder::Score
            || (has_classifier && header_max(files, "pooling_type") == 0);
        // The engine would read as many values as all those streams have, from the one that is left.
        let has_streams = header_max(files, "hyper_connection.count") > 1
            && model.embedding_width() > header_max(files, "embedding_length") as usize;
        ModelFacts {
            // An encoder's table of positions ends where its training did.
            context: match model.takes_whole_inputs() {
                true => context.min(model.trained_context()),
                false => context,
            },
            takes_whole_inputs: model.takes_whole_inputs(),
            embedding: match () {
                _ if ranks => Err("this model ranks documents, and makes no embeddings".into()),
                _ if has_streams => Err("the engine makes no embeddings with a model of this architecture. Use an embedding model".into()),
                _ => Ok(model.embedding_width()),
            },
        }
    }

    /// For the last step's outputs.
    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn executor(&self) -> &Executor {
        &self.executor
    }

    pub fn usage(&self) -> Usage {
        usage::measure(&self.main, &self.context, self.executor.expert_bytes())
    }

    pub fn step(&mut self, batch: Batch, kind: StepKind, output: Output) -> Result<(), Error> {
        self.executor.step(kind, || match output {
            Output::Logits => self.context.step(batch),
            Output::Embedding => self.context.embed(batch),
        })?;
        berth_ggml::note_progress();
        self.guard.check()
    }

    /// No step is due for now.
    pub fn idle(&mut self) {
        self.executor.idle();
    }

    /// Fails if a file has been written over.
    pub fn check_files(&mut self) -> Result<(), Error> {
        self.guard.check()
    }
}

impl Memory for LoadedModel {
    fn takes_checkpoints(&self) -> bool {
        self.takes_checkpoints
    }

    /// The next token has to find its whole window, and any state at least the token before it.
    fn can_keep(&self, sequence: u32, keep: usize) -> bool {
        let needed = keep.saturating_sub(self.main.model.window().max(1) as usize);
        (self.context.oldest_position(sequence)).is_some_and(|oldest| oldest <= needed)
    }

    fn checkpoint_bytes(&self, sequence: u32) -> usize {
        self.context.partial_state_bytes(sequence)
    }

    fn checkpoint(&self, sequence: u32) -> Option<Vec<u8>> {
        self.context.partial_state(sequence)
    }

    fn resume(&mut self, from: u32, to: u32, keep: usize, checkpoint: Option<&[u8]>) -> bool {
        let context = &mut self.context;
        if from != to {
            context.copy_sequence(from, to);
        }
        // The engine never reuses a cell of the window that two sequences share, so it would run out.
        let shares_window = (from != to && checkpoint.is_none())
            && (self.takes_checkpoints && self.main.model.window() > 0);
        let unshare = |it: &mut Context| {
            it.partial_state(to)
                .is_some_and(|own| it.set_partial_state(to, &own))
        };
        let has_resumed = checkpoint.is_none_or(|state| context.set_partial_state(to, state))
            && context.remove_from(to, keep)
            && (!shares_window || unshare(context));
        if !has_resumed {
            tracing::warn!("the engine could not resume a cached prefix, so it is read again");
            self.clear(to);
        }
        has_resumed
    }

    fn clear(&mut self, sequence: u32) {
        self.context.remove_from(sequence, 0);
    }
}
