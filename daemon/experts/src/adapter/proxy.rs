//! A GPU as the engine sees it, which also takes its layers' expert regions.
//!
//! The scheduler then gives it whole runs of layers, and activations stay on the GPU for as long
//! as the experts that they need are there.

use std::ffi::{c_char, c_void};
use std::rc::Rc;

use berth_ggml::{Backend, Device, sys};

use super::{Adapter, Link};
use crate::{region, tensor};

static GUID: [u8; 16] = *b"berth gpu proxy.";

/// Defines a callback that hands its arguments to a ggml function, with the wrapped object first.
macro_rules! forward {
    ($unwrap:ident: $this:ty => $target:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?) => {{
        unsafe extern "C" fn callback(this: $this, $($argument: $kind),*) $(-> $result)? {
            // SAFETY: ggml passes the proxy's own object, and arguments fit for the wrapped one.
            unsafe { sys::$target($unwrap(this), $($argument),*) }
        }
        Some(callback)
    }};
}

type RawDevice = sys::ggml_backend_dev_t;
type RawBackend = sys::ggml_backend_t;
type RawType = sys::ggml_backend_buffer_type_t;

pub(super) fn device(wrapped: Device, link: &Rc<Link>) -> Device {
    Adapter { link: Rc::downgrade(link), wrapped: Some(wrapped) }.into_device(sys::ggml_backend_device_i {
        get_name: forward!(gpu: RawDevice => ggml_backend_dev_name() -> *const c_char),
        get_description: forward!(gpu: RawDevice => ggml_backend_dev_description() -> *const c_char),
        get_memory: forward!(gpu: RawDevice => ggml_backend_dev_memory(free: *mut usize, total: *mut usize)),
        get_type: forward!(gpu: RawDevice => ggml_backend_dev_type() -> sys::ggml_backend_dev_type),
        get_buffer_type: forward!(gpu: RawDevice => ggml_backend_dev_buffer_type() -> RawType),
        get_host_buffer_type: forward!(gpu: RawDevice => ggml_backend_dev_host_buffer_type() -> RawType),
        offload_op: forward!(gpu: RawDevice => ggml_backend_dev_offload_op(operation: *const sys::ggml_tensor) -> bool),
        get_props: Some(properties),
        init_backend: Some(start),
        supports_op: Some(supports_op),
        supports_buft: Some(supports_type),
        ..Default::default()
    })
}

/// # Safety
/// `proxy` was made by [`device`].
unsafe fn gpu(proxy: RawDevice) -> RawDevice {
    // SAFETY: the caller's promise.
    unsafe { Adapter::of(proxy) }
        .wrapped
        .expect("a proxy wraps a device")
        .raw()
}

unsafe extern "C" fn properties(proxy: RawDevice, to: *mut sys::ggml_backend_dev_props) {
    // SAFETY: ggml passes the proxy and a valid pointer.
    unsafe {
        sys::ggml_backend_dev_get_props(gpu(proxy), to);
        // Events serve only pipeline parallelism, which is off.
        (*to).caps.events = false;
    }
}

unsafe extern "C" fn supports_op(proxy: RawDevice, operation: *const sys::ggml_tensor) -> bool {
    // SAFETY: ggml passes the proxy and a live tensor.
    unsafe {
        Adapter::of(proxy)
            .claims(operation)
            .unwrap_or_else(|| sys::ggml_backend_dev_supports_op(gpu(proxy), operation))
    }
}

unsafe extern "C" fn supports_type(proxy: RawDevice, buffer_type: RawType) -> bool {
    // SAFETY: ggml passes the proxy and a live type.
    unsafe {
        buffer_type == Adapter::of(proxy).link().weights_type.raw()
            || sys::ggml_backend_dev_supports_buft(gpu(proxy), buffer_type)
    }
}

/// The proxy's back end. ggml holds a pointer to the first field.
#[repr(C)]
struct Proxy {
    backend: sys::ggml_backend,
    queue: Rc<Backend>,
}

/// # Safety
/// `proxy` was made by [`start`] and not yet stopped.
unsafe fn queue(proxy: RawBackend) -> RawBackend {
    // SAFETY: the caller's promise.
    unsafe { (*proxy.cast::<Proxy>()).queue.raw() }
}

unsafe extern "C" fn start(device: RawDevice, _: *const c_char) -> RawBackend {
    // SAFETY: ggml passes the proxy.
    let adapter = unsafe { Adapter::of(device) };
    let Some(Ok(shared)) = adapter.wrapped.map(|wrapped| adapter.link().queue(wrapped)) else {
        return std::ptr::null_mut();
    };
    let iface = sys::ggml_backend_i {
        get_name: forward!(queue: RawBackend => ggml_backend_name() -> *const c_char),
        synchronize: forward!(queue: RawBackend => ggml_backend_synchronize()),
        set_tensor_async: forward!(queue: RawBackend => ggml_backend_tensor_set_async(
            tensor: *mut sys::ggml_tensor, from: *const c_void, offset: usize, bytes: usize
        )),
        get_tensor_async: forward!(queue: RawBackend => ggml_backend_tensor_get_async(
            tensor: *const sys::ggml_tensor, to: *mut c_void, offset: usize, bytes: usize
        )),
        cpy_tensor_async: Some(copy),
        graph_optimize: Some(optimize),
        graph_compute: Some(compute),
        free: Some(stop),
        ..Default::default()
    };
    let backend = sys::ggml_backend {
        guid: (&raw const GUID).cast_mut(),
        iface,
        device,
        context: std::ptr::null_mut(),
    };
    Box::into_raw(Box::new(Proxy {
        backend,
        queue: shared,
    }))
    .cast()
}

unsafe extern "C" fn stop(proxy: RawBackend) {
    // SAFETY: ggml gives back, once, what `start` made.
    drop(unsafe { Box::from_raw(proxy.cast::<Proxy>()) });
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
        let from = if std::ptr::eq((*from).guid, &GUID) {
            queue(from)
        } else {
            from
        };
        (*queue(to))
            .iface
            .cpy_tensor_async
            .is_some_and(|copy| copy(from, queue(to), source, target))
    }
}

/// Lets the GPU reorder each piece by itself, so that nothing moves into or across a region.
unsafe extern "C" fn optimize(
    proxy: RawBackend,
    graph: *mut sys::ggml_cgraph,
    hooks: *mut sys::ggml_backend_graph_optimize_params,
) {
    // SAFETY: ggml passes the proxy, a live graph and its hooks; each range lies within the graph.
    unsafe {
        let nodes = tensor::nodes(graph);
        for piece in region::pieces(&nodes, Adapter::of((*proxy).device).link().weights_type) {
            if piece.layer.is_none() {
                if let Some(optimize) = (*queue(proxy)).iface.graph_optimize {
                    let mut view = sys::ggml_graph_view(
                        graph,
                        piece.nodes.start as i32,
                        piece.nodes.end as i32,
                    );
                    optimize(queue(proxy), &mut view, hooks);
                }
            } else if let Some(((input, output), keep)) =
                region::ends(&nodes[piece.nodes]).zip((*hooks).add_alloc_dep)
            {
                // One share writes its rows while another has yet to read the input.
                keep((*hooks).user_data, input.raw(), output.raw());
            }
        }
    }
}

unsafe extern "C" fn compute(proxy: RawBackend, graph: *mut sys::ggml_cgraph) -> sys::ggml_status {
    // SAFETY: ggml passes the proxy, and a graph that it is running.
    unsafe { Adapter::of((*proxy).device).compute(graph) }
}
