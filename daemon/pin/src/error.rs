//! This crate's error.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the model needs {min} bytes of pinned memory for the engine's buffers and the smallest \
         staging, and may have {lease}. Raise `pin_cap` under [host], or the policy's `pin`"
    )]
    LeaseTooSmall { min: u64, lease: u64 },
    #[error("cannot allocate staging: {0}")]
    Staging(std::io::Error),
    #[error("cannot read experts from the model's file; was it cut or removed? ({0})")]
    Unreadable(nix::Error),
    #[error("CUDA: {0}")]
    Cuda(String),
}
