//! A GPU that is not there, for dry runs: it takes every operation and only notes sizes.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;

use crate::{BufferType, CacheType, CustomDevice, Device, Tensor, owned, sys};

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
        DummyDevice::padded(row as u64 * self.rows)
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

/// Its buffers have no memory behind them and it refuses to compute, so it serves only a model
/// that was loaded as a dry run.
#[derive(Clone, Copy, Debug)]
pub struct DummyDevice(Device);

struct Dummy {
    buffer_type: BufferType,
    name: CString,
    /// By address, as some models repeat a name in several caches.
    seen: Mutex<HashMap<usize, StateTensor>>,
}

impl CustomDevice for Dummy {
    const NAME: &CStr = c"Dummy";
    const KIND: sys::ggml_backend_dev_type = sys::GGML_BACKEND_DEVICE_TYPE_GPU;

    fn buffer_type(&self) -> BufferType {
        self.buffer_type
    }

    fn supports_buffer_type(&self, buffer_type: BufferType) -> bool {
        buffer_type == self.buffer_type
    }

    fn supports_op(&self, _: Tensor) -> bool {
        true
    }
}

impl DummyDevice {
    /// The engine tells buffer types apart by name, so each of a model's needs its own label.
    pub fn new(label: &str) -> Self {
        let functions = sys::ggml_backend_buffer_type_i {
            get_name: Some(name),
            alloc_buffer: Some(allocate),
            get_alignment: Some(alignment),
            get_alloc_size: Some(note_size),
            ..Default::default()
        };
        let dummy = |buffer_type| Dummy {
            buffer_type,
            name: CString::new(format!("dummy {label:?}")).expect("a NUL is escaped"),
            seen: Mutex::default(),
        };
        // SAFETY: the functions are those below, and the type's device is the one just made.
        unsafe {
            let ours = BufferType::custom(functions, |it| {
                dummy(it).into_device(Dummy::functions()).raw()
            });
            Self(Device::from_raw((*ours.raw()).device).expect("it has an owner"))
        }
    }

    pub fn device(self) -> Device {
        self.0
    }

    /// What a tensor of this size takes on it.
    pub fn padded(bytes: u64) -> u64 {
        bytes.next_multiple_of(ALIGNMENT as u64)
    }

    /// The state that it was asked to size since the last call. [`crate::Context::memory_use`]
    /// asks for all of it.
    pub fn take_state(self) -> Vec<StateTensor> {
        // SAFETY: `new` made the device.
        let seen = unsafe { Dummy::of(self.0.raw()) }.seen.lock();
        let mut seen = seen.expect("nothing panics under this lock");
        seen.drain().map(|(_, tensor)| tensor).collect()
    }
}

unsafe extern "C" fn name(buffer_type: sys::ggml_backend_buffer_type_t) -> *const c_char {
    // SAFETY: the engine passes our buffer type, whose device is a `Dummy`.
    unsafe { Dummy::of((*buffer_type).device).name.as_ptr() }
}

extern "C" fn alignment(_: sys::ggml_backend_buffer_type_t) -> usize {
    ALIGNMENT
}

/// The engine names state tensors `…_l<layer>`.
unsafe extern "C" fn note_size(
    buffer_type: sys::ggml_backend_buffer_type_t,
    raw: *const sys::ggml_tensor,
) -> usize {
    // SAFETY: the engine passes our buffer type, whose device is a `Dummy`, and a live tensor.
    unsafe {
        let (dummy, tensor) = (Dummy::of((*buffer_type).device), &*raw);
        let name = owned(tensor.name.as_ptr());
        if tensor.op == sys::GGML_OP_NONE
            && let Some((_, layer)) = name.rsplit_once("_l")
            && let (Ok(layer), Ok(mut seen)) = (layer.parse(), dummy.seen.lock())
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
