//! What a model's adapters share with its executor, and how they run the graphs that they are given.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use berth_ggml::{Backend, BufferType, Device, Tensor, sys};
use berth_host::Operation;
use berth_kernels::Instructions;

use crate::dispatch::Dispatcher;
use crate::subgraph::{self, ExpertSubgraph};
use crate::weights::ExpertWeights;
use crate::{Error, Result};

const MOST_PARSED_GRAPHS: usize = 1024;

pub(crate) struct Shared {
    pub weights_type: BufferType,
    /// `None` where the host uses ggml's kernels throughout.
    pub instructions: Option<Instructions>,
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
    parsed: HashMap<u64, Vec<Parsed>>,
}

/// A run of nodes of the engine's graph, by who computes it.
enum Parsed {
    Experts(Box<ExpertSubgraph>, View),
    Dense(Operation),
    /// For the wrapped GPU, or one thread of the CPU.
    Forwarded(View),
}

/// Each has an id of its own, so that a GPU can record it once.
struct View(sys::ggml_cgraph);

// SAFETY: it is used only by the thread that runs the graph which it views.
unsafe impl Send for View {}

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
        unsafe { self.run(&mut state, graph, device) }.unwrap_or_else(|error| {
            state.error = Some(error);
            sys::GGML_STATUS_FAILED
        })
    }

    /// # Safety
    /// As for [`Self::compute`].
    unsafe fn run(
        &self,
        state: &mut State,
        graph: *mut sys::ggml_cgraph,
        device: Option<Device>,
    ) -> Result<sys::ggml_status> {
        let dispatcher = state.dispatcher.as_mut().ok_or(Error::NotStarted)?;
        let backend = self.backend(device.unwrap_or(dispatcher.host.device))?;
        // SAFETY: the caller's promise.
        let id = unsafe { (*graph).uid };
        if id == 0 || !state.parsed.contains_key(&id) {
            if state.parsed.len() >= MOST_PARSED_GRAPHS {
                state.parsed.clear();
            }
            // SAFETY: the caller's promise.
            let parsed = unsafe { self.parse(graph, device, &dispatcher.weights) }?;
            state.parsed.insert(id, parsed);
        }
        for parsed in &state.parsed[&id] {
            berth_ggml::note_progress();
            match parsed {
                Parsed::Experts(subgraph, view) => {
                    dispatcher.run(subgraph, &mut { view.0 }, device)?
                }
                Parsed::Dense(operation) => {
                    let kernels = dispatcher.kernels.as_mut();
                    // SAFETY: the caller's promise.
                    unsafe { operation.run(kernels.expect("only berth's kernels claim these")) };
                }
                Parsed::Forwarded(view) => {
                    // SAFETY: a view of the running graph, whose tensors lie on this device.
                    let status = unsafe {
                        sys::ggml_backend_graph_compute_async(*backend.lock(), &mut { view.0 })
                    };
                    if status != sys::GGML_STATUS_SUCCESS {
                        return Ok(status);
                    }
                }
            }
        }
        Ok(sys::GGML_STATUS_SUCCESS)
    }

    /// # Safety
    /// As for [`Self::compute`]. The result is valid while the engine runs a graph with this id.
    unsafe fn parse(
        &self,
        graph: *mut sys::ggml_cgraph,
        device: Option<Device>,
        weights: &ExpertWeights,
    ) -> Result<Vec<Parsed>> {
        // SAFETY: the caller's promise.
        let nodes = unsafe { Tensor::nodes(graph) };
        // SAFETY: every range below lies within the graph.
        let view = |range: Range<usize>| unsafe {
            View(sys::ggml_cgraph {
                uid: sys::ggml_graph_next_uid(),
                ..sys::ggml_graph_view(graph, range.start as i32, range.end as i32)
            })
        };
        let forward = |range: Range<usize>| {
            (!nodes[range.clone()].iter().all(|node| node.is_view()))
                .then(|| Parsed::Forwarded(view(range)))
        };
        let mut parsed = Vec::new();
        for segment in subgraph::segments(&nodes, self.weights_type) {
            let mut range = segment.nodes;
            if let Some(layer) = segment.layer {
                let subgraph = ExpertSubgraph::parse(&nodes[range.clone()], layer, weights)?;
                parsed.push(Parsed::Experts(subgraph.into(), view(range)));
                continue;
            }
            for index in range.clone().filter(|_| device.is_none()) {
                if let Some(operation) = Operation::of(nodes[index]) {
                    parsed.extend(forward(range.start..index));
                    parsed.push(Parsed::Dense(operation));
                    range.start = index + 1;
                }
            }
            parsed.extend(forward(range));
        }
        Ok(parsed)
    }
}
