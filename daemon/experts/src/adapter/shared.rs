//! What a model's adapters share with its executor, and how they run the graphs that they are given.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use berth_ggml::{Backend, BufferType, Device, Tensor, sys};
use berth_kernels::Instructions;

use crate::dispatch::Dispatcher;
use crate::pieces::{self, Piece};
use crate::self_check::LayerProgram;
use crate::subgraph::{self, ExpertSubgraph};
use crate::weights::ExpertWeights;
use crate::{Error, Result};

const MOST_PARSED_GRAPHS: usize = 1024;

pub(crate) struct Shared {
    pub weights_type: BufferType,
    /// `None` where the host uses ggml's kernels throughout.
    pub instructions: Option<Instructions>,
    /// Known once the model has been loaded.
    pub weights: OnceLock<ExpertWeights>,
    /// For each of those layers, as the engine showed it while it made a context.
    pub programs: Mutex<Vec<Option<LayerProgram>>>,
    /// For each layer, the device that runs all but its experts; `None` is the host.
    pub dense_devices: Vec<Option<Device>>,
    /// A proxy and the executor share one back end on a device, so that their work stays in order.
    pub backends: Mutex<HashMap<Device, Weak<Backend>>>,
    /// Only a thread that runs steps or makes contexts takes this lock.
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    /// Present while the executor runs.
    pub dispatcher: Option<Dispatcher>,
    /// Why the last step failed.
    pub error: Option<Error>,
    /// The engine runs one graph for many steps, and gives each a new id when it changes.
    parsed: HashMap<u64, Vec<Piece>>,
}

impl Shared {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn dense_device(&self, layer: u32) -> Option<Device> {
        self.dense_devices.get(layer as usize).copied().flatten()
    }

    /// Whether the adapter for `device` runs the operation; `None` if it is none of the executor's.
    pub(crate) fn claims(&self, operation: Tensor, device: Option<Device>) -> Option<bool> {
        subgraph::layer_of(operation, self.weights_type)
            .map(|layer| self.dense_device(layer) == device)
    }

    pub(crate) fn backend(&self, device: Device) -> Result<Arc<Backend>> {
        let mut backends = self.backends.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(backend) = backends.get(&device).and_then(Weak::upgrade) {
            return Ok(backend);
        }
        let backend = Arc::new(Backend::new(device, 1)?);
        backends.insert(device, Arc::downgrade(&backend));
        Ok(backend)
    }

    pub(crate) fn programs(&self) -> MutexGuard<'_, Vec<Option<LayerProgram>>> {
        self.programs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes the program of a subgraph that the engine is laying out. One that cannot be read fails
    /// the step that runs it.
    pub(crate) fn observe(&self, nodes: &[Tensor], number: u32) {
        let (mut programs, weights) = (self.programs(), self.weights.get());
        if let Some((weights, layer)) = weights.and_then(|it| Some((it, it.index_of(number)?)))
            && programs[layer].is_none()
            && let Ok(subgraph) = ExpertSubgraph::parse_program(nodes, number, weights)
        {
            programs[layer] = Some(LayerProgram {
                used: subgraph.ids.size(0),
                program: subgraph.program,
                dense_device: self.dense_device(number),
            });
        }
    }

    /// Runs a graph's subgraphs, and hands what lies between them to `device`'s own back end.
    ///
    /// # Safety
    /// `graph` is one that the engine is running, with memory for every tensor.
    pub(crate) unsafe fn compute(
        &self,
        graph: *mut sys::ggml_cgraph,
        device: Option<Device>,
    ) -> sys::ggml_status {
        let mut state = self.state();
        // SAFETY: the caller's promise.
        match unsafe { self.run(&mut state, graph, device) } {
            Ok(()) => sys::GGML_STATUS_SUCCESS,
            Err(error) => {
                state.error = Some(error);
                sys::GGML_STATUS_FAILED
            }
        }
    }

    /// # Safety
    /// As for [`Self::compute`].
    unsafe fn run(
        &self,
        state: &mut State,
        graph: *mut sys::ggml_cgraph,
        device: Option<Device>,
    ) -> Result<()> {
        let dispatcher = state.dispatcher.as_mut().ok_or(Error::NotStarted)?;
        // SAFETY: the caller's promise.
        let id = unsafe { (*graph).uid };
        if id == 0 || !state.parsed.contains_key(&id) {
            if state.parsed.len() >= MOST_PARSED_GRAPHS {
                state.parsed.clear();
            }
            let (on_gpu, weights) = (device.is_some(), &dispatcher.weights);
            // SAFETY: the caller's promise.
            let pieces = unsafe { pieces::cut(graph, on_gpu, weights, self.weights_type) }?;
            state.parsed.insert(id, pieces);
        }
        dispatcher.run(&state.parsed[&id], device)
    }
}
