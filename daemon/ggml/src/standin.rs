//! A GPU that is not there, for dry runs: it takes every operation and only notes sizes.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;

use crate::{CacheType, Device, Weight, owned, sys};

/// The CPU's. A real device may pad more, which a dry run on it shows.
const ALIGNMENT: usize = 32;

/// One tensor of a KV cache or of recurrent state.
#[derive(Clone, Copy, Debug)]
pub struct StateTensor {
    pub layer: usize,
    kind: sys::ggml_type,
    row_length: i64,
    /// One for each token that it holds, or for each sequence.
    pub rows: u64,
}

impl StateTensor {
    pub fn bytes(&self) -> u64 {
        // SAFETY: the type is one that the engine gave this row length.
        let row = unsafe { sys::ggml_row_size(self.kind, self.row_length) };
        StandIn::padded(row as u64 * self.rows)
    }

    /// The same tensor in a context whose cache has the type `to` instead of `from`. `None` if its
    /// rows do not divide into blocks of that type.
    pub fn retyped(&self, from: CacheType, to: CacheType) -> Option<Self> {
        if self.kind != from.raw() {
            return Some(*self);
        }
        let kind = to.raw();
        // SAFETY: a valid type.
        let block = unsafe { sys::ggml_blck_size(kind) };
        (self.row_length % block == 0).then_some(Self { kind, ..*self })
    }
}

/// The context of a stand-in's buffer type.
#[derive(Debug)]
struct Memory {
    name: CString,
    /// By address, as some models repeat a name in several caches.
    seen: Mutex<HashMap<usize, StateTensor>>,
}

/// Its few bytes are never freed, since the engine expects devices to last.
///
/// Its buffers have no memory behind them and it refuses to compute, so it serves only a model
/// that was loaded as a dry run.
#[derive(Clone, Copy, Debug)]
pub struct StandIn {
    device: Device,
    memory: &'static Memory,
}

impl StandIn {
    /// The engine tells memories apart by name, so each stand-in of a model needs its own label.
    pub fn new(label: &str) -> Self {
        let memory: &'static Memory = Box::leak(Box::new(Memory {
            name: CString::new(format!("stand-in {label:?}")).expect("a NUL is escaped"),
            seen: Mutex::default(),
        }));
        let device = Box::into_raw(Box::default());
        let buffer_type = Box::into_raw(Box::new(sys::ggml_backend_buffer_type {
            iface: sys::ggml_backend_buffer_type_i {
                get_name: Some(name_of_memory),
                alloc_buffer: Some(allocate),
                get_alignment: Some(alignment),
                get_alloc_size: Some(note_size),
                ..Default::default()
            },
            device,
            context: std::ptr::from_ref(memory).cast_mut().cast(),
        }));
        let registry = Box::into_raw(Box::new(sys::ggml_backend_reg {
            api_version: sys::GGML_BACKEND_API_VERSION as i32,
            iface: sys::ggml_backend_reg_i {
                get_name: Some(name),
                ..Default::default()
            },
            context: null_mut(),
        }));
        let iface = sys::ggml_backend_device_i {
            get_name: Some(name),
            get_description: Some(name),
            get_memory: Some(free_and_total),
            get_type: Some(kind),
            get_props: Some(properties),
            init_backend: Some(start),
            get_buffer_type: Some(own_buffer_type),
            supports_op: Some(supports_operation),
            supports_buft: Some(supports_buffer_type),
            ..Default::default()
        };
        // SAFETY: `device` is our own allocation, complete after this write, and never freed.
        let device = unsafe {
            *device = sys::ggml_backend_device {
                iface,
                reg: registry,
                context: buffer_type.cast(),
            };
            Device::from_raw(device).expect("a box is not null")
        };
        Self { device, memory }
    }

    pub fn device(self) -> Device {
        self.device
    }

    /// What a tensor of this size takes on it.
    pub fn padded(bytes: u64) -> u64 {
        bytes.next_multiple_of(ALIGNMENT as u64)
    }

    /// The state that it was asked to size since the last call. [`crate::Context::memory_use`]
    /// asks for all of it.
    pub fn take_state(self) -> Vec<StateTensor> {
        let mut seen = self
            .memory
            .seen
            .lock()
            .expect("nothing panics under this lock");
        seen.drain().map(|(_, tensor)| tensor).collect()
    }
}

impl Weight<'_> {
    /// The engine keeps the tables that it reads lazily in a buffer of their own.
    pub fn shares_buffer_with(self, other: Self) -> bool {
        // SAFETY: the model owns both tensors.
        unsafe { (*self.raw()).buffer == (*other.raw()).buffer }
    }

    /// The engine's number for the type of its values.
    pub fn type_id(self) -> u32 {
        // SAFETY: the model owns the tensor.
        unsafe { (*self.raw()).type_ }
    }
}

extern "C" fn name<T>(_: *mut T) -> *const c_char {
    c"StandIn".as_ptr()
}

unsafe extern "C" fn name_of_memory(buffer_type: sys::ggml_backend_buffer_type_t) -> *const c_char {
    // SAFETY: the engine passes our buffer type, whose context is a `Memory`.
    unsafe { (*(*buffer_type).context.cast::<Memory>()).name.as_ptr() }
}

extern "C" fn alignment(_: sys::ggml_backend_buffer_type_t) -> usize {
    ALIGNMENT
}

/// The engine names state tensors `…_l<layer>`.
unsafe extern "C" fn note_size(
    buffer_type: sys::ggml_backend_buffer_type_t,
    raw: *const sys::ggml_tensor,
) -> usize {
    // SAFETY: the engine passes our buffer type, whose context is a `Memory`, and a live tensor.
    unsafe {
        let (memory, tensor) = (&*(*buffer_type).context.cast::<Memory>(), &*raw);
        let name = owned(tensor.name.as_ptr());
        if tensor.op == sys::GGML_OP_NONE
            && let Some((_, layer)) = name.rsplit_once("_l")
            && let (Ok(layer), Ok(mut seen)) = (layer.parse(), memory.seen.lock())
        {
            let state = StateTensor {
                layer,
                kind: tensor.type_,
                row_length: tensor.ne[0],
                rows: sys::ggml_nrows(raw) as u64,
            };
            seen.insert(raw.addr(), state);
        }
        sys::ggml_nbytes(raw)
    }
}

/// Even a dry run allocates and clears recurrent state, so it gets addresses that lead nowhere.
unsafe extern "C" fn allocate(
    buffer_type: sys::ggml_backend_buffer_type_t,
    size: usize,
) -> sys::ggml_backend_buffer_t {
    type Buffer = sys::ggml_backend_buffer_t;
    type Tensor = *mut sys::ggml_tensor;
    extern "C" fn base(_: Buffer) -> *mut c_void {
        without_provenance_mut(ALIGNMENT)
    }
    extern "C" fn clear(_: Buffer, _: u8) {}
    extern "C" fn fill(_: Buffer, _: Tensor, _: u8, _: usize, _: usize) {}
    extern "C" fn write(_: Buffer, _: Tensor, _: *const c_void, _: usize, _: usize) {}

    let iface = sys::ggml_backend_buffer_i {
        get_base: Some(base),
        clear: Some(clear),
        memset_tensor: Some(fill),
        set_tensor: Some(write),
        ..Default::default()
    };
    // SAFETY: the type is ours. It is no host type, so the engine never follows those addresses.
    unsafe { sys::ggml_backend_buffer_init(buffer_type, iface, null_mut(), size) }
}

unsafe extern "C" fn free_and_total(
    _: sys::ggml_backend_dev_t,
    free: *mut usize,
    total: *mut usize,
) {
    // SAFETY: the engine passes two places to write to.
    unsafe { (*free, *total) = (usize::MAX, usize::MAX) };
}

extern "C" fn kind(_: sys::ggml_backend_dev_t) -> sys::ggml_backend_dev_type {
    sys::GGML_BACKEND_DEVICE_TYPE_GPU
}

unsafe extern "C" fn properties(
    device: sys::ggml_backend_dev_t,
    properties: *mut sys::ggml_backend_dev_props,
) {
    let ours = sys::ggml_backend_dev_props {
        name: name(device),
        description: name(device),
        type_: kind(device),
        ..Default::default()
    };
    // SAFETY: the engine passes a place to write to.
    unsafe { *properties = ours };
}

unsafe extern "C" fn own_buffer_type(
    device: sys::ggml_backend_dev_t,
) -> sys::ggml_backend_buffer_type_t {
    // SAFETY: the engine passes our device, whose context is its buffer type.
    unsafe { (*device).context.cast() }
}

extern "C" fn supports_operation(_: sys::ggml_backend_dev_t, _: *const sys::ggml_tensor) -> bool {
    true
}

unsafe extern "C" fn supports_buffer_type(
    device: sys::ggml_backend_dev_t,
    buffer_type: sys::ggml_backend_buffer_type_t,
) -> bool {
    // SAFETY: the engine passes our device.
    buffer_type == unsafe { own_buffer_type(device) }
}

extern "C" fn start(device: sys::ggml_backend_dev_t, _: *const c_char) -> sys::ggml_backend_t {
    static GUID: [u8; 16] = *b"berth's stand-in";
    unsafe extern "C" fn free(backend: sys::ggml_backend_t) {
        // SAFETY: it is the box below, and the engine frees a back end once.
        drop(unsafe { Box::from_raw(backend) });
    }
    extern "C" fn compute(_: sys::ggml_backend_t, _: *mut sys::ggml_cgraph) -> sys::ggml_status {
        sys::GGML_STATUS_FAILED
    }

    Box::into_raw(Box::new(sys::ggml_backend {
        guid: (&raw const GUID).cast_mut(),
        iface: sys::ggml_backend_i {
            get_name: Some(name),
            free: Some(free),
            graph_compute: Some(compute),
            ..Default::default()
        },
        device,
        context: null_mut(),
    }))
}
