//! CUDA's driver, loaded at run time: facts about its devices, and registration of host memory.

use std::ffi::CStr;
use std::ops::Range;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{DriverError, result};

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CudaDevice {
    /// CUDA's own index, as in the engine's `CUDA0`.
    pub ordinal: u32,
    /// As `nvidia-smi -L` prints it.
    pub uuid: String,
    /// In lower case, as `0000:c1:00.0`.
    pub pci: String,
    /// It shares the host's memory.
    pub integrated: bool,
    pub memory: u64,
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Cuda(format!("{:?}", error.0))
    }
}

/// Empty where there is no driver or no card; an error where the driver does not start.
pub fn cuda_devices() -> Result<Vec<CudaDevice>, Error> {
    // SAFETY: this loads the system's libcuda, if any. Every other call would panic without it.
    if !unsafe { sys::is_culib_present() } {
        return Ok(Vec::new());
    }
    match result::init() {
        Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(Vec::new()),
        started => started?,
    }
    (0..result::device::get_count()?).map(describe).collect()
}

fn describe(ordinal: i32) -> Result<CudaDevice, Error> {
    let device = result::device::get(ordinal)?;
    let hex = result::device::get_uuid(device)?
        .bytes
        .map(|byte| format!("{byte:02x}"));
    let uuid = [&hex[..4], &hex[4..6], &hex[6..8], &hex[8..10], &hex[10..]]
        .map(<[String]>::concat)
        .join("-");
    let mut pci = [0; 32];
    // SAFETY: the driver gave us the device, and writes a C string of at most the given length.
    unsafe {
        sys::cuDeviceGetPCIBusId(pci.as_mut_ptr(), pci.len() as i32, device).result()?;
        Ok(CudaDevice {
            ordinal: ordinal as u32,
            uuid: format!("GPU-{uuid}"),
            pci: CStr::from_ptr(pci.as_ptr())
                .to_string_lossy()
                .to_lowercase(),
            integrated: result::device::get_attribute(
                device,
                Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED,
            )? != 0,
            memory: result::device::total_mem(device)? as u64,
        })
    }
}

/// Registers host memory for every CUDA device of this process.
#[derive(Debug)]
pub struct CudaRegistry {
    device: sys::CUdevice,
    /// The primary context, which the engine uses too.
    context: sys::CUcontext,
    takes_read_only: bool,
}

// SAFETY: a context may be made current on any thread, and each call below does so first.
unsafe impl Send for CudaRegistry {}

impl CudaRegistry {
    /// For the CUDA devices with these ordinals, of which there is at least one.
    pub fn new(ordinals: &[u32]) -> Result<Self, Error> {
        let known = cuda_devices()?.len();
        if ordinals.is_empty() || ordinals.iter().any(|&ordinal| ordinal as usize >= known) {
            return Err(Error::Cuda(format!(
                "the driver has {known} devices, and not {ordinals:?}"
            )));
        }
        let mut takes_read_only = true;
        for &ordinal in ordinals {
            let attribute = Attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED;
            // SAFETY: the driver gave us the device. One too old to know the attribute lacks it.
            let supported = unsafe {
                result::device::get_attribute(result::device::get(ordinal as i32)?, attribute)
            };
            takes_read_only &= supported.is_ok_and(|value| value != 0);
        }
        let device = result::device::get(ordinals[0] as i32)?;
        // SAFETY: the driver gave us the device; the context is released on drop.
        let context = unsafe { result::primary_ctx::retain(device) }?;
        Ok(Self {
            device,
            context,
            takes_read_only,
        })
    }

    pub(crate) fn takes_read_only(&self) -> bool {
        self.takes_read_only
    }

    /// # Safety
    /// `pages` stay mapped until they are unregistered.
    pub(crate) unsafe fn register(
        &self,
        pages: &Range<usize>,
        read_only: bool,
    ) -> Result<(), Error> {
        let mut flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        if read_only {
            flags |= sys::CU_MEMHOSTREGISTER_READ_ONLY;
        }
        // SAFETY: the context is retained, and the caller keeps the pages mapped.
        unsafe {
            result::ctx::set_current(self.context)?;
            Ok(sys::cuMemHostRegister_v2(pages.start as *mut _, pages.len(), flags).result()?)
        }
    }

    pub(crate) fn unregister(&self, pages: &Range<usize>) -> Result<(), Error> {
        // SAFETY: the context is retained, and the driver refuses an address that it does not know.
        unsafe {
            result::ctx::set_current(self.context)?;
            Ok(sys::cuMemHostUnregister(pages.start as *mut _).result()?)
        }
    }
}

impl Drop for CudaRegistry {
    fn drop(&mut self) {
        // SAFETY: this matches the retain in `new`.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}
