//! The engine's devices.

use std::ptr::NonNull;

use crate::runtime::failure;
use crate::{BufferType, Result, Tensor, init, owned, sys};

/// A handle to a device, which lives as long as the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Device(NonNull<sys::ggml_backend_device>);

// SAFETY: a device is immutable once registered, and its queries may come from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Cpu,
    /// A discrete GPU, or any remote device.
    Gpu,
    /// A GPU that uses the host's memory.
    Integrated,
    Other,
}

impl Device {
    /// # Safety
    /// `raw` is a complete device that outlives every use of the handle.
    pub unsafe fn from_raw(raw: sys::ggml_backend_dev_t) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    pub fn raw(self) -> sys::ggml_backend_dev_t {
        self.0.as_ptr()
    }

    /// The CPU and every local device of every back end.
    pub fn local() -> Vec<Self> {
        init();
        // SAFETY: indices below the count give registered devices, which are never freed.
        unsafe {
            (0..sys::ggml_backend_dev_count())
                .filter_map(|index| Self::from_raw(sys::ggml_backend_dev_get(index)))
                .collect()
        }
    }

    pub fn cpu() -> Result<Self> {
        let found = Self::local()
            .into_iter()
            .find(|device| device.kind() == DeviceKind::Cpu);
        found.ok_or_else(|| {
            failure("no CPU back end was found in ../lib/berth beside berthd; install berth again")
        })
    }

    /// The engine's name, such as `CUDA0`.
    pub fn name(self) -> String {
        // SAFETY: the device is live and returns a C string.
        unsafe { owned(sys::ggml_backend_dev_name(self.raw())) }
    }

    pub fn description(self) -> String {
        // SAFETY: the device is live and returns a C string.
        unsafe { owned(sys::ggml_backend_dev_description(self.raw())) }
    }

    /// CUDA's own index of a card that the CUDA back end drives.
    pub fn cuda_ordinal(self) -> Option<u32> {
        self.name().strip_prefix("CUDA")?.parse().ok()
    }

    pub fn is_vulkan(self) -> bool {
        self.name().starts_with("Vulkan")
    }

    pub fn kind(self) -> DeviceKind {
        // SAFETY: the device is live.
        match unsafe { sys::ggml_backend_dev_type(self.raw()) } {
            sys::GGML_BACKEND_DEVICE_TYPE_CPU => DeviceKind::Cpu,
            sys::GGML_BACKEND_DEVICE_TYPE_GPU => DeviceKind::Gpu,
            sys::GGML_BACKEND_DEVICE_TYPE_IGPU => DeviceKind::Integrated,
            _ => DeviceKind::Other,
        }
    }

    /// Free and total bytes.
    pub fn memory(self) -> (u64, u64) {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the device is live, and both pointers are valid.
        unsafe { sys::ggml_backend_dev_memory(self.raw(), &mut free, &mut total) };
        (free as u64, total as u64)
    }

    /// In lower case, as `0000:c1:00.0`.
    pub fn pci_address(self) -> Option<String> {
        let mut properties = sys::ggml_backend_dev_props::default();
        // SAFETY: the device is live, and leaves `device_id` null or a C string.
        let address = unsafe {
            sys::ggml_backend_dev_get_props(self.raw(), &mut properties);
            owned(properties.device_id)
        };
        Some(address).filter(|address| !address.is_empty())
    }

    pub fn supports(self, operation: Tensor) -> bool {
        // SAFETY: both are live.
        unsafe { sys::ggml_backend_dev_supports_op(self.raw(), operation.raw()) }
    }

    pub fn buffer_type(self) -> BufferType {
        // SAFETY: every device has a buffer type, which lives as long as it does.
        unsafe { BufferType::from_raw(sys::ggml_backend_dev_buffer_type(self.raw())) }
    }

    /// The page-locked host memory that this device's back end hands out, if any.
    pub fn pinned_buffer_type(self) -> Option<BufferType> {
        // SAFETY: the device is live, and returns null or a type that lives as long as it does.
        unsafe {
            let raw = sys::ggml_backend_dev_host_buffer_type(self.raw());
            (!raw.is_null()).then(|| BufferType::from_raw(raw))
        }
    }
}
