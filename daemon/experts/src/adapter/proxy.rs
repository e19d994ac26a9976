//! Wraps a GPU so that it also accepts its layers' expert subgraphs, whose weights it lacks.
//!
//! ggml's scheduler then gives it whole runs of layers, and activations stay on the GPU for as
//! long as the experts that they need are there.

use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;
use std::sync::Arc;

use berth_ggml::{Backend, BufferType, CustomDevice, Device, Optimize, Tensor, sys};

use super::shared::Shared;
use crate::{pieces, subgraph};

static GUID: [u8; 16] = *b"berth gpu proxy.";

/// Defines a callback that hands its arguments to a ggml function, with the wrapped object first.
macro_rules! forward {
    ($unwrap:ident: $this:ty => $target:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?) => {{
        unsafe extern "C" fn callback(this: $this, $($argument: $kind),*) $(-> $result)? {
            // SAFETY: ggml passes the proxy's own object, and arguments fit for the wrapped one.
            unsafe { $unwrap(this, |wrapped| sys::$target(wrapped, $($argument),*)) }
        }
        Some(callback)
    }};
}

type RawDevice = sys::ggml_backend_dev_t;
type RawBackend = sys::ggml_backend_t;

struct Proxy {
    shared: &'static Shared,
    gpu: Device,
}

impl CustomDevice for Proxy {
    const NAME: &CStr = c"Experts";
    const KIND: sys::ggml_backend_dev_type = sys::GGML_BACKEND_DEVICE_TYPE_GPU;
    const OPTIMIZE: Optimize = Some(optimize);

    fn buffer_type(&self) -> BufferType {
        self.gpu.buffer_type()
    }

    fn supports_buffer_type(&self, buffer_type: BufferType) -> bool {
        buffer_type == self.shared.weights_type
            // SAFETY: both are live.
            || unsafe { sys::ggml_backend_dev_supports_buft(self.gpu.raw(), buffer_type.raw()) }
    }

    fn supports_op(&self, operation: Tensor) -> bool {
        (self.shared.claims(operation, Some(self.gpu)))
            .unwrap_or_else(|| self.gpu.supports(operation))
    }

    unsafe fn compute(&self, graph: *mut sys::ggml_cgraph) -> sys::ggml_status {
        // SAFETY: the caller's promise.
        unsafe { self.shared.compute(graph, Some(self.gpu)) }
    }
}

pub(super) fn device(gpu: Device, shared: &'static Shared) -> Device {
    let functions = sys::ggml_backend_device_i {
        get_name: forward!(with_gpu: RawDevice => ggml_backend_dev_name() -> *const c_char),
        get_description: forward!(with_gpu: RawDevice => ggml_backend_dev_description() -> *const c_char),
        get_memory: forward!(with_gpu: RawDevice => ggml_backend_dev_memory(free: *mut usize, total: *mut usize)),
        get_type: forward!(with_gpu: RawDevice => ggml_backend_dev_type() -> sys::ggml_backend_dev_type),
        get_host_buffer_type: forward!(with_gpu: RawDevice => ggml_backend_dev_host_buffer_type() -> sys::ggml_backend_buffer_type_t),
        offload_op: forward!(with_gpu: RawDevice => ggml_backend_dev_offload_op(operation: *const sys::ggml_tensor) -> bool),
        get_props: Some(properties),
        init_backend: Some(start),
        ..Proxy::functions()
    };
    // SAFETY: each function answers as the GPU's own does.
    unsafe { Proxy { shared, gpu }.into_device(functions) }
}

/// # Safety
/// `proxy` was made by [`device`].
unsafe fn with_gpu<T>(proxy: RawDevice, call: impl FnOnce(RawDevice) -> T) -> T {
    // SAFETY: the caller's promise.
    call(unsafe { Proxy::of(proxy) }.gpu.raw())
}

/// # Safety
/// `proxy` was made by [`start`] and not yet stopped.
unsafe fn with_backend<T>(proxy: RawBackend, call: impl FnOnce(RawBackend) -> T) -> T {
    // SAFETY: the caller's promise.
    call(*unsafe { &*(*proxy).context.cast::<Backend>() }.lock())
}

unsafe extern "C" fn properties(proxy: RawDevice, to: *mut sys::ggml_backend_dev_props) {
    // SAFETY: ggml passes the proxy and a valid pointer.
    unsafe {
        with_gpu(proxy, |gpu| sys::ggml_backend_dev_get_props(gpu, to));
        // Events serve only pipeline parallelism, which is off.
        (*to).caps.events = false;
    }
}

unsafe extern "C" fn start(device: RawDevice, _: *const c_char) -> RawBackend {
    // SAFETY: ggml passes the proxy.
    let Proxy { shared, gpu } = unsafe { Proxy::of(device) };
    let Ok(shared_backend) = shared.backend(*gpu) else {
        return std::ptr::null_mut();
    };
    let iface = sys::ggml_backend_i {
        get_name: forward!(with_backend: RawBackend => ggml_backend_name() -> *const c_char),
        synchronize: forward!(with_backend: RawBackend => ggml_backend_synchronize()),
        set_tensor_async: forward!(with_backend: RawBackend => ggml_backend_tensor_set_async(
            tensor: *mut sys::ggml_tensor, from: *const c_void, offset: usize, bytes: usize
        )),
        get_tensor_async: forward!(with_backend: RawBackend => ggml_backend_tensor_get_async(
            tensor: *const sys::ggml_tensor, to: *mut c_void, offset: usize, bytes: usize
        )),
        cpy_tensor_async: Some(copy),
        free: Some(stop),
        ..Proxy::backend(device).iface
    };
    Box::into_raw(Box::new(sys::ggml_backend {
        guid: (&raw const GUID).cast_mut(),
        iface,
        device,
        context: Arc::into_raw(shared_backend).cast_mut().cast(),
    }))
}

unsafe extern "C" fn stop(proxy: RawBackend) {
    // SAFETY: ggml gives back, once, what `start` made.
    drop(unsafe { Arc::from_raw(Box::from_raw(proxy).context.cast::<Backend>()) });
}

/// A GPU copies straight from another only if it recognises that one's back end.
unsafe extern "C" fn copy(
    from: RawBackend,
    to: RawBackend,
    source: *const sys::ggml_tensor,
    target: *mut sys::ggml_tensor,
) -> bool {
    // SAFETY: `to` is a proxy, and `from` is one if it has our GUID.
    unsafe {
        let copy = |from| with_backend(to, |to| sys::berth_copy_async(from, to, source, target));
        match std::ptr::eq((*from).guid, &GUID) {
            // Two proxies may wrap one back end, whose lock cannot be taken twice.
            true => (*from).context != (*to).context && with_backend(from, copy),
            false => copy(from),
        }
    }
}

/// Lets the GPU reorder each segment by itself, so that nothing moves into or across a subgraph. A
/// shared expert moves up to its layer's subgraph, so that it can run while the host works on that.
unsafe extern "C" fn optimize(
    proxy: RawBackend,
    graph: *mut sys::ggml_cgraph,
    hooks: *mut sys::ggml_backend_graph_optimize_params,
) {
    // SAFETY: ggml passes the proxy, a live graph and its hooks; each range lies within the graph.
    unsafe {
        let (nodes, shared) = (Tensor::nodes(graph), Proxy::of((*proxy).device).shared);
        let leave_to_gpu = |start: usize, end: usize| {
            let mut view = sys::ggml_graph_view(graph, start as i32, end as i32);
            with_backend(proxy, |gpu| sys::berth_optimize(gpu, &mut view, hooks));
        };
        let mut before = None;
        for segment in subgraph::segments(&nodes, shared.weights_type) {
            let (own, Range { mut start, end }) = (&nodes[segment.nodes.clone()], segment.nodes);
            if let Some(layer) = segment.layer {
                shared.observe(own, layer);
                before = subgraph::boundary(own);
                if let Some([input, _, output]) = before {
                    // One device writes its rows while another has yet to read the input.
                    sys::berth_keep_until(hooks, input.raw(), output.raw());
                }
                continue;
            }
            if let Some([input, _, output]) = before.take()
                && let Some(run) = pieces::shared_expert(own, output)
            {
                std::slice::from_raw_parts_mut((*graph).nodes.add(start), run.end)
                    .rotate_left(run.start);
                let last = own[run.clone()].iter().rfind(|node| !node.is_view());
                sys::berth_keep_until(hooks, input.raw(), last.expect("it has a product").raw());
                start += run.len();
            }
            leave_to_gpu(start, end);
        }
    }
}
