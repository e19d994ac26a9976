//! The accelerator, for layers that run on the host, and the buffer types of berth's weights there.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

use berth_ggml::{BufferType, Device, sys};

use super::{Adapter, Link, NAME, leak_device, name};

/// That of the CPU's own buffers, and of tensors in a GGUF file.
const ALIGNMENT: usize = 32;

/// For the executor's weights, which the scheduler can then tell apart from the CPU's.
pub(super) fn weights_type() -> BufferType {
    host_type(name)
}

/// For dense matrices that keep the file's layout. An override to the CPU's own type would still
/// let the engine repack them.
pub fn mapped_type() -> BufferType {
    extern "C" fn name(_: sys::ggml_backend_buffer_type_t) -> *const c_char {
        c"Mapped".as_ptr()
    }
    host_type(name)
}

/// Host memory, mapped or allocated as the CPU's is. The engine tells such types apart by name.
fn host_type(name: extern "C" fn(sys::ggml_backend_buffer_type_t) -> *const c_char) -> BufferType {
    let iface = sys::ggml_backend_buffer_type_i {
        get_name: Some(name),
        alloc_buffer: Some(allocate),
        get_alignment: Some(alignment),
        is_host: Some(is_host),
        ..Default::default()
    };
    let buffer_type = Box::into_raw(Box::new(sys::ggml_backend_buffer_type {
        iface,
        device: null_mut(),
        context: null_mut(),
    }));
    // The engine maps a file only into the default buffer type of a device that takes host pointers.
    let owner = sys::ggml_backend_device_i {
        get_buffer_type: Some(owned_type),
        buffer_from_host_ptr: Some(wrap_mapping),
        ..memoryless_device()
    };
    // SAFETY: the type is complete once it has its device, and neither is ever freed.
    unsafe {
        (*buffer_type).device = leak_device(owner, buffer_type.cast()).raw();
        BufferType::from_raw(buffer_type)
    }
}

pub(super) fn accelerator(link: &Rc<Link>) -> Device {
    Adapter {
        link: Rc::downgrade(link),
        wrapped: None,
    }
    .into_device(sys::ggml_backend_device_i {
        // The CPU's, so that both share one compute buffer and no weight is offered to this device.
        get_buffer_type: Some(cpu_type),
        init_backend: Some(start),
        supports_op: Some(supports_op),
        supports_buft: Some(supports_type),
        ..memoryless_device()
    })
}

fn memoryless_device() -> sys::ggml_backend_device_i {
    sys::ggml_backend_device_i {
        get_name: Some(name),
        get_description: Some(name),
        get_memory: Some(memory),
        get_type: Some(kind),
        get_props: Some(properties),
        ..Default::default()
    }
}

unsafe extern "C" fn memory(_: sys::ggml_backend_dev_t, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes two valid pointers.
    unsafe { (*free, *total) = (0, 0) }
}

extern "C" fn kind(_: sys::ggml_backend_dev_t) -> sys::ggml_backend_dev_type {
    sys::GGML_BACKEND_DEVICE_TYPE_ACCEL
}

unsafe extern "C" fn properties(
    device: sys::ggml_backend_dev_t,
    to: *mut sys::ggml_backend_dev_props,
) {
    // SAFETY: ggml passes one of our devices and a valid pointer.
    unsafe {
        let buffer_from_host_ptr = (*device).iface.buffer_from_host_ptr.is_some();
        *to = sys::ggml_backend_dev_props {
            name: NAME.as_ptr(),
            description: NAME.as_ptr(),
            type_: kind(device),
            caps: sys::ggml_backend_dev_caps {
                buffer_from_host_ptr,
                mmap_support: true,
                ..Default::default()
            },
            ..Default::default()
        }
    }
}

extern "C" fn alignment(_: sys::ggml_backend_buffer_type_t) -> usize {
    ALIGNMENT
}

extern "C" fn is_host(_: sys::ggml_backend_buffer_type_t) -> bool {
    true
}

unsafe extern "C" fn owned_type(owner: sys::ggml_backend_dev_t) -> sys::ggml_backend_buffer_type_t {
    // SAFETY: ggml passes the owner, whose context is its buffer type.
    unsafe { (*owner).context.cast() }
}

/// # Safety
/// `buffer` is null, or a new buffer of the CPU's.
unsafe fn relabel(
    buffer: sys::ggml_backend_buffer_t,
    to: sys::ggml_backend_buffer_type_t,
) -> sys::ggml_backend_buffer_t {
    // SAFETY: the caller's promise. A CPU buffer's functions never look at its type.
    if let Some(buffer) = unsafe { buffer.as_mut() } {
        buffer.buft = to;
    }
    buffer
}

unsafe extern "C" fn allocate(
    ours: sys::ggml_backend_buffer_type_t,
    bytes: usize,
) -> sys::ggml_backend_buffer_t {
    // SAFETY: the buffer is new.
    unsafe {
        relabel(
            sys::ggml_backend_buft_alloc_buffer(sys::ggml_backend_cpu_buffer_type(), bytes),
            ours,
        )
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
        relabel(
            sys::ggml_backend_cpu_buffer_from_ptr(start, bytes),
            owned_type(owner),
        )
    }
}

unsafe extern "C" fn cpu_type(_: sys::ggml_backend_dev_t) -> sys::ggml_backend_buffer_type_t {
    // SAFETY: no arguments.
    unsafe { sys::ggml_backend_cpu_buffer_type() }
}

unsafe extern "C" fn supports_op(
    device: sys::ggml_backend_dev_t,
    operation: *const sys::ggml_tensor,
) -> bool {
    // SAFETY: ggml passes the accelerator and a live tensor.
    unsafe { Adapter::of(device).claims(operation) }.unwrap_or(false)
}

unsafe extern "C" fn supports_type(
    _: sys::ggml_backend_dev_t,
    buffer_type: sys::ggml_backend_buffer_type_t,
) -> bool {
    // SAFETY: ggml passes a live type.
    unsafe { sys::ggml_backend_buft_is_host(buffer_type) }
}

extern "C" fn start(device: sys::ggml_backend_dev_t, _: *const c_char) -> sys::ggml_backend_t {
    static GUID: [u8; 16] = *b"berth accelerate";
    let iface = sys::ggml_backend_i {
        get_name: Some(name),
        free: Some(stop),
        graph_compute: Some(compute),
        ..Default::default()
    };
    Box::into_raw(Box::new(sys::ggml_backend {
        guid: (&raw const GUID).cast_mut(),
        iface,
        device,
        context: null_mut(),
    }))
}

unsafe extern "C" fn stop(backend: sys::ggml_backend_t) {
    // SAFETY: ggml gives back, once, what `start` made.
    drop(unsafe { Box::from_raw(backend) });
}

unsafe extern "C" fn compute(
    backend: sys::ggml_backend_t,
    graph: *mut sys::ggml_cgraph,
) -> sys::ggml_status {
    // SAFETY: ggml passes what `start` made, and a graph that it is running.
    unsafe { Adapter::of((*backend).device).compute(graph) }
}
