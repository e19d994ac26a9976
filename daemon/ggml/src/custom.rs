//! Devices that berth implements itself. None is registered with ggml, so one affects only the
//! model that it is given to.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use crate::{BufferType, Device, Tensor, sys};

/// Sees each graph before its tensors get their memory, and may reorder its nodes.
pub type Optimize = Option<
    unsafe extern "C" fn(
        sys::ggml_backend_t,
        *mut sys::ggml_cgraph,
        *mut sys::ggml_backend_graph_optimize_params,
    ),
>;

/// A model may be used from any thread, and so may its devices.
pub trait CustomDevice: Sized + Send + Sync + 'static {
    const NAME: &CStr;
    const KIND: sys::ggml_backend_dev_type;
    const OPTIMIZE: Optimize = None;

    fn buffer_type(&self) -> BufferType;
    fn supports_buffer_type(&self, buffer_type: BufferType) -> bool;

    /// The handle is good only during the call.
    fn supports_op(&self, operation: Tensor) -> bool;

    /// # Safety
    /// The engine is running `graph`, with memory for every tensor.
    unsafe fn compute(&self, _graph: *mut sys::ggml_cgraph) -> sys::ggml_status {
        sys::GGML_STATUS_FAILED
    }

    /// Its own functions, and the usual ones for the rest.
    fn functions() -> sys::ggml_backend_device_i {
        sys::ggml_backend_device_i {
            get_name: Some(name::<Self, _>),
            get_description: Some(name::<Self, _>),
            get_memory: Some(memory::<Self>),
            get_type: Some(kind::<Self>),
            get_props: Some(properties::<Self>),
            init_backend: Some(start::<Self>),
            get_buffer_type: Some(buffer_type::<Self>),
            supports_op: Some(supports_op::<Self>),
            supports_buft: Some(supports_buffer_type::<Self>),
            ..Default::default()
        }
    }

    /// A back end of `device`, to be boxed. Its functions may be replaced.
    fn backend(device: sys::ggml_backend_dev_t) -> sys::ggml_backend {
        static GUID: [u8; 16] = *b"a berth back end";
        sys::ggml_backend {
            guid: (&raw const GUID).cast_mut(),
            iface: sys::ggml_backend_i {
                get_name: Some(name::<Self, _>),
                free: Some(stop),
                graph_compute: Some(compute::<Self>),
                graph_optimize: Self::OPTIMIZE,
                ..Default::default()
            },
            device,
            context: null_mut(),
        }
    }

    /// Its few bytes are never freed, since the engine expects devices to last.
    ///
    /// # Safety
    /// `functions` are [`Self::functions`], or others that keep to ggml-backend-impl.h.
    unsafe fn into_device(self, functions: sys::ggml_backend_device_i) -> Device {
        let registry = sys::ggml_backend_reg {
            api_version: sys::GGML_BACKEND_API_VERSION as i32,
            iface: sys::ggml_backend_reg_i {
                get_name: Some(name::<Self, _>),
                ..Default::default()
            },
            context: null_mut(),
        };
        let device = Box::into_raw(Box::new(sys::ggml_backend_device {
            iface: functions,
            reg: Box::into_raw(Box::new(registry)),
            context: Box::into_raw(Box::new(self)).cast(),
        }));
        // SAFETY: the device is complete and never freed.
        unsafe { Device::from_raw(device) }.expect("a box is not null")
    }

    /// # Safety
    /// `device` came from [`Self::into_device`].
    unsafe fn of(device: sys::ggml_backend_dev_t) -> &'static Self {
        // SAFETY: the caller's promise.
        unsafe { &*(*device).context.cast() }
    }
}

type RawDevice = sys::ggml_backend_dev_t;
type RawType = sys::ggml_backend_buffer_type_t;

extern "C" fn name<D: CustomDevice, Of>(_: Of) -> *const c_char {
    D::NAME.as_ptr()
}

extern "C" fn kind<D: CustomDevice>(_: RawDevice) -> sys::ggml_backend_dev_type {
    D::KIND
}

unsafe extern "C" fn memory<D: CustomDevice>(_: RawDevice, free: *mut usize, total: *mut usize) {
    let is_gpu = D::KIND == sys::GGML_BACKEND_DEVICE_TYPE_GPU;
    let bytes = if is_gpu { usize::MAX } else { 0 };
    // SAFETY: ggml passes two places to write to.
    unsafe { (*free, *total) = (bytes, bytes) }
}

unsafe extern "C" fn properties<D: CustomDevice>(
    device: RawDevice,
    to: *mut sys::ggml_backend_dev_props,
) {
    // SAFETY: ggml passes our device and a place to write to.
    unsafe {
        *to = sys::ggml_backend_dev_props {
            name: D::NAME.as_ptr(),
            description: D::NAME.as_ptr(),
            type_: D::KIND,
            ..Default::default()
        };
        (*to).caps.buffer_from_host_ptr = (*device).iface.buffer_from_host_ptr.is_some();
        (*to).caps.mmap_support = true;
        // So that a dry run on dummies makes the room for a pipeline that cards would.
        let is_gpu = D::KIND == sys::GGML_BACKEND_DEVICE_TYPE_GPU;
        ((*to).caps.async_, (*to).caps.events) = (is_gpu, is_gpu);
    }
}

unsafe extern "C" fn buffer_type<D: CustomDevice>(device: RawDevice) -> RawType {
    // SAFETY: ggml passes our device.
    unsafe { D::of(device) }.buffer_type().raw()
}

unsafe extern "C" fn supports_buffer_type<D: CustomDevice>(
    device: RawDevice,
    raw: RawType,
) -> bool {
    // SAFETY: ggml passes our device and a live type.
    unsafe { D::of(device).supports_buffer_type(BufferType::from_raw(raw)) }
}

unsafe extern "C" fn supports_op<D: CustomDevice>(
    device: RawDevice,
    raw: *const sys::ggml_tensor,
) -> bool {
    // SAFETY: ggml passes our device and a tensor that is live during the call.
    unsafe { Tensor::from_raw(raw).is_some_and(|operation| D::of(device).supports_op(operation)) }
}

extern "C" fn start<D: CustomDevice>(device: RawDevice, _: *const c_char) -> sys::ggml_backend_t {
    Box::into_raw(Box::new(D::backend(device)))
}

unsafe extern "C" fn stop(backend: sys::ggml_backend_t) {
    // SAFETY: ggml gives back, once, what `start` made.
    drop(unsafe { Box::from_raw(backend) });
}

unsafe extern "C" fn compute<D: CustomDevice>(
    backend: sys::ggml_backend_t,
    graph: *mut sys::ggml_cgraph,
) -> sys::ggml_status {
    // SAFETY: ggml passes a back end of our device, and a graph that it is running.
    unsafe { D::of((*backend).device).compute(graph) }
}
