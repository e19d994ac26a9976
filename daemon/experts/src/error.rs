//! This crate's error.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] berth_ggml::Error),
    #[error(transparent)]
    Pin(#[from] berth_pin::Error),
    #[error(
        "device {device:?} cannot run {operation} for this model's experts; take it out of `hot` and `cold`"
    )]
    Unsupported { device: String, operation: String },
    #[error(
        "device {device:?} computed the experts of layer {layer} wrongly for {step}, so its answers would be wrong. Check its driver and its plug-in, or take it out of the policy"
    )]
    Miscomputed {
        device: String,
        layer: u32,
        step: &'static str,
    },
    #[error("the model has no executor to run its experts")]
    NotStarted,
    #[error("device {0:?} failed to run its experts")]
    DeviceFailed(String),
    #[error("device {0:?} has too little scratch memory for one expert's activations")]
    NoScratch(String),
    #[error(
        "berth cannot divide this model's experts ({0}); choose a policy under which they all fit on devices"
    )]
    Unfamiliar(String),
    #[error(
        "the router chose expert {id} of {experts} in layer {layer}; the model's file is damaged"
    )]
    BadExpert { layer: u32, id: i32, experts: usize },
}

pub type Result<T> = std::result::Result<T, Error>;
