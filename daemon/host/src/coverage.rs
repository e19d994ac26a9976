//! What berth's own kernels can run on this processor.

use std::ffi::CStr;

use berth_ggml::sys;
use berth_kernels::{Format, Instructions};
use berth_protocol::HostKernels;

/// `None` where ggml's kernels are used throughout.
pub fn instructions(kernels: HostKernels) -> Option<Instructions> {
    let best = Instructions::available().into_iter().next();
    best.filter(|_| kernels == HostKernels::Berth)
}

/// `None` for a type that the kernels cannot multiply by.
pub fn format(kind: sys::ggml_type) -> Option<Format> {
    // SAFETY: ggml gives a static C string for each of its types.
    let name = (kind < sys::GGML_TYPE_COUNT)
        .then(|| unsafe { CStr::from_ptr(sys::ggml_type_name(kind)) })?;
    Format::named(name.to_str().ok()?)
}
