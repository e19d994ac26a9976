//! What a model's adapters share with its executor, and how they run the graphs that they are given.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use berth_ggml::{Backend, BufferType, Device, Tensor, sys};
use berth_host::Operation;
use berth_kernels::Instructions;

use crate::dispatch::Dispatcher;
use crate::region::{self, Region};
use crate::weights::Weights;
use crate::{Error, Result};

const MOST_PARSED_GRAPHS: usize = 1024;

pub(crate) struct Shared {
    pub weights_type: BufferType,
    /// `None` where the host uses ggml's kernels throughout.
    pub instructions: Option<Instructions>,
    /// For each layer, the device that runs its dense part; `None` is the host.
    pub homes: Vec<Option<Device>>,
    /// A proxy and the executor share one queue on a device, so that their work stays in order.
    pub queues: Mutex<HashMap<Device, Weak<Backend>>>,
    /// Only a thread that runs steps takes this lock.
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

/// A part of the engine's graph.
enum Parsed {
    Region(Box<Region>, View),
    Dense(Operation),
    /// For the wrapped GPU, or one thread of the CPU.
    Forwarded(View),
}

/// Each has an id of its own, so that a GPU can replay it.
struct View(sys::ggml_cgraph);

// SAFETY: it is used only by the thread that runs the graph which it views.
unsafe impl Send for View {}

impl Shared {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn home(&self, layer: u32) -> Option<Device> {
        self.homes.get(layer as usize).copied().flatten()
    }

    /// Whether the adapter for `home` runs the operation; `None` if it is none of the executor's.
    pub(crate) fn claims(&self, operation: Tensor, home: Option<Device>) -> Option<bool> {
        region::claim(operation, self.weights_type).map(|layer| self.home(layer) == home)
    }

    pub(crate) fn queue(&self, device: Device) -> Result<Arc<Backend>> {
        let mut queues = self.queues.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(queue) = queues.get(&device).and_then(Weak::upgrade) {
            return Ok(queue);
        }
        let queue = Arc::new(Backend::new(device, 1)?);
        queues.insert(device, Arc::downgrade(&queue));
        Ok(queue)
    }

    /// Runs a graph's regions, and hands what lies between them to `home`'s own back end.
    ///
    /// # Safety
    /// `graph` is one that the engine is running, with memory for every tensor.
    pub(crate) unsafe fn compute(
        &self,
        graph: *mut sys::ggml_cgraph,
        home: Option<Device>,
    ) -> sys::ggml_status {
        let mut state = self.state();
        // SAFETY: the caller's promise.
        unsafe { self.run(&mut state, graph, home) }.unwrap_or_else(|error| {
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
        home: Option<Device>,
    ) -> Result<sys::ggml_status> {
        let dispatcher = state.dispatcher.as_mut().ok_or(Error::NotStarted)?;
        let queue = self.queue(home.unwrap_or(dispatcher.host.device))?;
        // SAFETY: the caller's promise.
        let id = unsafe { (*graph).uid };
        if id == 0 || !state.parsed.contains_key(&id) {
            if state.parsed.len() >= MOST_PARSED_GRAPHS {
                state.parsed.clear();
            }
            // SAFETY: the caller's promise.
            state
                .parsed
                .insert(id, unsafe { self.parse(graph, home, &dispatcher.weights) }?);
        }
        for part in &state.parsed[&id] {
            berth_ggml::note_progress();
            match part {
                Parsed::Region(region, view) => dispatcher.run(region, &mut { view.0 }, home)?,
                Parsed::Dense(operation) => {
                    let kernels = dispatcher.kernels.as_mut();
                    // SAFETY: the caller's promise.
                    unsafe { operation.run(kernels.expect("only berth's kernels claim these")) };
                }
                Parsed::Forwarded(view) => {
                    // SAFETY: a view of the running graph, whose tensors lie on this device.
                    let status = unsafe {
                        sys::ggml_backend_graph_compute_async(*queue.lock(), &mut { view.0 })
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
        home: Option<Device>,
        weights: &Weights,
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
        for piece in region::pieces(&nodes, self.weights_type) {
            let mut range = piece.nodes;
            if let Some(layer) = piece.layer {
                let region = Region::parse(&nodes[range.clone()], layer, weights)?;
                parsed.push(Parsed::Region(region.into(), view(range)));
                continue;
            }
            for index in range.clone().filter(|_| home.is_none()) {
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
