/// Why the supervisor turns a caller away.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("no model is named {name:?}. {hint}")]
    Unknown { name: String, hint: String },
    #[error("{model} has {limit} requests already. Try again soon, or raise `limits.queue`")]
    QueueFull { model: String, limit: usize },
    /// Nothing is wrong, but the model cannot be had now.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
    #[error("berthd is stopping")]
    Stopping,
}
