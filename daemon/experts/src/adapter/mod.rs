//! The small ggml devices that feed the executor.
//!
//! A [`proxy`] wraps each GPU that runs dense layers, and an accelerator serves the layers that
//! run on the host. A third device only owns the buffer type by which the executor's weights
//! are known. None is registered with ggml, so they affect no other model in the process.

mod host;
mod proxy;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::ptr::null_mut;
use std::rc::{Rc, Weak};

use berth_ggml::{Backend, BufferType, Device, ModelOptions, sys};
use berth_kernels::Instructions;

use crate::dense::{self, Operation};
use crate::dispatch::Dispatcher;
use crate::recipe::HostKernels;
use crate::region::{self, Region};
use crate::tensor::{self, Tensor};
use crate::weights::expert_pattern;
use crate::{Error, Result};

pub use host::mapped_type;

/// Joins the engine's devices for one model to its executor.
pub struct Adapters(pub(crate) Rc<Link>);

pub(crate) struct Link {
    pub weights_type: BufferType,
    /// `None` where the host uses ggml's kernels throughout.
    pub instructions: Option<Instructions>,
    /// Whether the accelerator takes dense operations too.
    runs_dense: bool,
    /// Whether it also takes the light operations between those, as when no other device might.
    runs_light: bool,
    /// For each layer, the device that runs its dense part; `None` is the host.
    homes: Vec<Option<Device>>,
    /// A proxy and the executor share one queue on a device, so that their work stays in order.
    queues: RefCell<HashMap<Device, Rc<Backend>>>,
    pub dispatcher: RefCell<Option<Dispatcher>>,
    /// What the engine only hears of as a failed step.
    pub error: RefCell<Option<Error>>,
    /// The engine runs one graph for many steps, and gives each a new id when it changes.
    parsed: RefCell<HashMap<u64, Rc<[Parsed]>>>,
}

/// A part of the engine's graph. Each view has an id of its own, so that a GPU can replay it.
enum Parsed {
    Region(Box<Region>, sys::ggml_cgraph),
    Dense(Operation),
    /// For the wrapped GPU, or one thread of the CPU.
    Forwarded(sys::ggml_cgraph),
}

const MOST_PARSED_GRAPHS: usize = 1024;

impl Adapters {
    /// Changes `options` so that the experts of `layers` go to the executor. `total_layers` counts
    /// the output, as the options' devices do. With `offloads`, a GPU takes over the host's dense
    /// products in a prefill, so those are left to ggml's CPU back end.
    pub fn install(
        options: &mut ModelOptions,
        layers: &[u32],
        total_layers: u32,
        kernels: HostKernels,
        offloads: bool,
    ) -> Self {
        let instructions = kernels.instructions();
        let runs_dense = instructions.is_some() && !offloads;

        let on_devices = options
            .devices
            .iter()
            .flat_map(|&(device, count)| (0..count).map(move |_| Some(device)));
        let mut homes =
            vec![None; (total_layers as usize).saturating_sub(on_devices.clone().count())];
        homes.extend(on_devices);
        let link = Rc::new(Link {
            weights_type: host::weights_type(),
            instructions,
            runs_dense,
            runs_light: runs_dense && options.devices.is_empty(),
            homes,
            queues: RefCell::default(),
            dispatcher: RefCell::default(),
            error: RefCell::default(),
            parsed: RefCell::default(),
        });
        let is_home = |place: Option<Device>| layers.iter().any(|&layer| link.home(layer) == place);
        for (device, _) in options
            .devices
            .iter_mut()
            .filter(|(device, _)| is_home(Some(*device)))
        {
            *device = proxy::device(*device, &link);
        }
        if is_home(None) || (runs_dense && link.homes.contains(&None)) {
            options.devices.push((host::accelerator(&link), 0));
        }
        if !layers.is_empty() {
            options
                .overrides
                .push((expert_pattern(layers), link.weights_type));
        }
        Self(link)
    }

    /// The buffer type of the weights that the executor owns.
    pub fn weights_type(&self) -> BufferType {
        self.0.weights_type
    }
}

impl Link {
    pub(crate) fn home(&self, layer: u32) -> Option<Device> {
        self.homes.get(layer as usize).copied().flatten()
    }

    pub(crate) fn queue(&self, device: Device) -> Result<Rc<Backend>> {
        if let Some(queue) = self.queues.borrow().get(&device) {
            return Ok(queue.clone());
        }
        let queue = Rc::new(Backend::new(device, 1)?);
        self.queues.borrow_mut().insert(device, queue.clone());
        Ok(queue)
    }

    /// Runs a graph's regions, and hands what lies between them to `home`'s own back end.
    ///
    /// # Safety
    /// `graph` is one that the engine is running, with memory for every tensor.
    unsafe fn run(
        &self,
        graph: *mut sys::ggml_cgraph,
        home: Option<Device>,
    ) -> Result<sys::ggml_status> {
        let mut dispatcher = self.dispatcher.borrow_mut();
        let dispatcher = dispatcher
            .as_mut()
            .expect("a step runs only while the executor does");
        let queue = self.queue(home.unwrap_or(dispatcher.host.device))?;
        // SAFETY: the caller's promise.
        for part in unsafe { self.parse(graph, home, dispatcher) }?.iter() {
            berth_ggml::note_progress();
            match part {
                Parsed::Region(region, graph) => dispatcher.run(region, &mut { *graph }, home)?,
                Parsed::Dense(operation) => {
                    let kernels = dispatcher
                        .kernels
                        .as_mut()
                        .expect("these are claimed only for berth's kernels");
                    // SAFETY: the caller's promise.
                    unsafe { operation.run(kernels) };
                }
                Parsed::Forwarded(graph) => {
                    // SAFETY: a view of the running graph, whose tensors lie on this device.
                    let status = unsafe {
                        sys::ggml_backend_graph_compute_async(queue.raw(), &mut { *graph })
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
    /// As for [`Self::run`]. The result is valid while the engine runs a graph with this id.
    unsafe fn parse(
        &self,
        graph: *mut sys::ggml_cgraph,
        home: Option<Device>,
        dispatcher: &Dispatcher,
    ) -> Result<Rc<[Parsed]>> {
        // SAFETY: the caller's promise.
        let id = unsafe { (*graph).uid };
        let mut known = self.parsed.borrow_mut();
        if let Some(parsed) = known.get(&id).filter(|_| id != 0) {
            return Ok(parsed.clone());
        }
        // SAFETY: the caller's promise.
        let nodes = unsafe { tensor::nodes(graph) };
        // SAFETY: every range below lies within the graph.
        let view = |range: Range<usize>| unsafe {
            sys::ggml_cgraph {
                uid: sys::ggml_graph_next_uid(),
                ..sys::ggml_graph_view(graph, range.start as i32, range.end as i32)
            }
        };
        let forward = |range: Range<usize>| {
            (!nodes[range.clone()].iter().all(|node| node.is_view()))
                .then(|| Parsed::Forwarded(view(range)))
        };
        let mut parsed = Vec::new();
        for region::Piece {
            nodes: mut range,
            layer,
        } in region::pieces(&nodes, self.weights_type)
        {
            if let Some(layer) = layer {
                parsed.push(Parsed::Region(
                    Region::parse(&nodes[range.clone()], layer, &dispatcher.weights)?.into(),
                    view(range),
                ));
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
        let parsed: Rc<[Parsed]> = parsed.into();
        if known.len() >= MOST_PARSED_GRAPHS {
            known.clear();
        }
        known.insert(id, parsed.clone());
        Ok(parsed)
    }
}

/// What the context of an adapter's device points to. Like every ggml device, it is never freed.
struct Adapter {
    link: Weak<Link>,
    /// The GPU behind a proxy; `None` for the accelerator.
    wrapped: Option<Device>,
}

impl Adapter {
    fn into_device(self, iface: sys::ggml_backend_device_i) -> Device {
        leak_device(iface, Box::into_raw(Box::new(self)).cast())
    }

    /// # Safety
    /// `device` was made by [`Self::into_device`].
    unsafe fn of(device: sys::ggml_backend_dev_t) -> &'static Self {
        // SAFETY: the caller's promise.
        unsafe { &*(*device).context.cast() }
    }

    fn link(&self) -> Rc<Link> {
        self.link
            .upgrade()
            .expect("the adapters outlive the model's contexts")
    }

    /// Whether this adapter runs the operation; `None` if it is none of the executor's.
    ///
    /// # Safety
    /// `operation` is live.
    unsafe fn claims(&self, operation: *const sys::ggml_tensor) -> Option<bool> {
        let link = self.link();
        // SAFETY: the caller's promise.
        let operation = unsafe { Tensor::from_raw(operation) }?;
        match region::claim(operation, link.weights_type) {
            Some(layer) => Some(link.home(layer) == self.wrapped),
            // While it makes a context, the engine turns flash attention off if any device but
            // the CPU would run it. So these are claimed only once the executor has started.
            None if link.runs_dense
                && self.wrapped.is_none()
                && link.dispatcher.borrow().is_some() =>
            {
                match Operation::of(operation) {
                    Some(Operation::Product(_) | Operation::Attention(_)) => true,
                    // These could as well be another device's, next to a layer on the host.
                    Some(Operation::DeltaNet(_) | Operation::RowFactors(_)) => link.runs_light,
                    None => link.runs_light && dense::is_light(operation),
                }
                .then_some(true)
            }
            None => None,
        }
    }

    /// # Safety
    /// As for [`Link::run`].
    unsafe fn compute(&self, graph: *mut sys::ggml_cgraph) -> sys::ggml_status {
        let link = self.link();
        // SAFETY: the caller's promise.
        unsafe { link.run(graph, self.wrapped) }.unwrap_or_else(|error| {
            link.error.replace(Some(error));
            sys::GGML_STATUS_FAILED
        })
    }
}

const NAME: &CStr = c"Experts";

extern "C" fn name<Of>(_: Of) -> *const c_char {
    NAME.as_ptr()
}

fn leak_device(iface: sys::ggml_backend_device_i, context: *mut std::ffi::c_void) -> Device {
    let registry = sys::ggml_backend_reg {
        api_version: sys::GGML_BACKEND_API_VERSION as i32,
        iface: sys::ggml_backend_reg_i {
            get_name: Some(name),
            ..Default::default()
        },
        context: null_mut(),
    };
    let device = sys::ggml_backend_device {
        iface,
        reg: Box::into_raw(Box::new(registry)),
        context,
    };
    // SAFETY: the device is complete and never freed.
    unsafe { Device::from_raw(Box::into_raw(Box::new(device))) }.expect("a box is not null")
}
