//! The device for layers that run on the host, which ggml calls an accelerator, and the buffer types
//! of berth's weights there.

use std::ffi::{CStr, c_char, c_void};

use berth_ggml::{BufferType, CustomDevice, Device, Optimize, Tensor, sys};
use berth_host::Claims;

use super::shared::Shared;
use crate::subgraph;

/// That of the CPU's own buffers, and of tensors in a GGUF file.
const ALIGNMENT: usize = 32;

struct Accelerator {
    shared: &'static Shared,
    claims: Claims,
}

pub(super) fn device(shared: &'static Shared, claims: Claims) -> Device {
    // SAFETY: the functions are the usual ones.
    unsafe { Accelerator { shared, claims }.into_device(Accelerator::functions()) }
}

unsafe extern "C" fn observe(
    backend: sys::ggml_backend_t,
    graph: *mut sys::ggml_cgraph,
    _: *mut sys::ggml_backend_graph_optimize_params,
) {
    // SAFETY: ggml passes a back end of our device, and a live graph.
    let (shared, nodes) = unsafe {
        (
            Accelerator::of((*backend).device).shared,
            Tensor::nodes(graph),
        )
    };
    for segment in subgraph::segments(&nodes, shared.weights_type) {
        if let Some(layer) = segment.layer {
            shared.observe(&nodes[segment.nodes], layer);
        }
    }
}

impl CustomDevice for Accelerator {
    const NAME: &CStr = c"Experts";
    const KIND: sys::ggml_backend_dev_type = sys::GGML_BACKEND_DEVICE_TYPE_ACCEL;
    const OPTIMIZE: Optimize = Some(observe);

    /// The CPU's, so that both share one compute buffer and no weight is offered to this device.
    fn buffer_type(&self) -> BufferType {
        // SAFETY: the CPU's type is static.
        unsafe { BufferType::from_raw(sys::ggml_backend_cpu_buffer_type()) }
    }

    fn supports_buffer_type(&self, buffer_type: BufferType) -> bool {
        buffer_type.is_plain_host_memory()
    }

    fn supports_op(&self, operation: Tensor) -> bool {
        // While it makes a context, the engine turns flash attention off if any device but the CPU
        // would run it. So dense operations are claimed only once the executor has started.
        (self.shared.claims(operation, None)).unwrap_or_else(|| {
            self.shared.state().dispatcher.is_some() && self.claims.includes(operation)
        })
    }

    unsafe fn compute(&self, graph: *mut sys::ggml_cgraph) -> sys::ggml_status {
        // SAFETY: the caller's promise.
        unsafe { self.shared.compute(graph, None) }
    }
}

/// The engine maps a file only into the default buffer type of a device that takes host pointers.
struct Owner(BufferType);

impl CustomDevice for Owner {
    const NAME: &CStr = Accelerator::NAME;
    const KIND: sys::ggml_backend_dev_type = Accelerator::KIND;

    fn buffer_type(&self) -> BufferType {
        self.0
    }

    fn supports_buffer_type(&self, _: BufferType) -> bool {
        false
    }

    fn supports_op(&self, _: Tensor) -> bool {
        false
    }
}

type RawType = sys::ggml_backend_buffer_type_t;

/// For the executor's weights, which ggml's scheduler can then tell apart from the CPU's.
pub(super) fn weights_type() -> BufferType {
    extern "C" fn name(_: RawType) -> *const c_char {
        Accelerator::NAME.as_ptr()
    }
    host_type(name)
}

/// For dense matrices that keep the file's layout. An override to the CPU's own type would still
/// let the engine repack them.
pub fn mapped_type() -> BufferType {
    extern "C" fn name(_: RawType) -> *const c_char {
        c"Mapped".as_ptr()
    }
    host_type(name)
}

/// Host memory, mapped or allocated as the CPU's is. The engine tells such types apart by name.
fn host_type(name: extern "C" fn(RawType) -> *const c_char) -> BufferType {
    let of_type = sys::ggml_backend_buffer_type_i {
        get_name: Some(name),
        alloc_buffer: Some(allocate),
        get_alignment: Some(alignment),
        is_host: Some(is_host),
        ..Default::default()
    };
    let of_owner = sys::ggml_backend_device_i {
        buffer_from_host_ptr: Some(wrap_mapping),
        ..Owner::functions()
    };
    // SAFETY: the functions are those below.
    unsafe { BufferType::custom(of_type, |ours| Owner(ours).into_device(of_owner).raw()) }
}

extern "C" fn alignment(_: RawType) -> usize {
    ALIGNMENT
}

extern "C" fn is_host(_: RawType) -> bool {
    true
}

/// # Safety
/// `buffer` is null, or a new buffer of the CPU's.
unsafe fn relabel(buffer: sys::ggml_backend_buffer_t, to: RawType) -> sys::ggml_backend_buffer_t {
    // SAFETY: the caller's promise. A CPU buffer's functions never look at its type.
    if let Some(buffer) = unsafe { buffer.as_mut() } {
        buffer.buft = to;
    }
    buffer
}

unsafe extern "C" fn allocate(ours: RawType, bytes: usize) -> sys::ggml_backend_buffer_t {
    // SAFETY: the buffer is new.
    unsafe {
        let cpu = sys::ggml_backend_cpu_buffer_type();
        relabel(sys::ggml_backend_buft_alloc_buffer(cpu, bytes), ours)
    }
}

unsafe extern "C" fn wrap_mapping(
    owner: sys::ggml_backend_dev_t,
    start: *mut c_void,
    bytes: usize,
    _largest_tensor: usize,
) -> sys::ggml_backend_buffer_t {
    // SAFETY: the buffer is new, and the engine keeps its mapping for as long as the buffer.
    unsafe {
        let buffer = sys::ggml_backend_cpu_buffer_from_ptr(start, bytes);
        relabel(buffer, Owner::of(owner).0.raw())
    }
}
