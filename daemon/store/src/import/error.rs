//! Why an import fails.

use crate::StoreError;

#[derive(Debug)]
pub enum ImportError {
    Refused(String),
    Store(StoreError),
}

impl ImportError {
    /// Adds to a refusal's reason.
    pub fn with(self, more: &str) -> Self {
        match self {
            Self::Refused(reason) => Self::Refused(reason + more),
            other => other,
        }
    }
}

impl From<StoreError> for ImportError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

pub type Result<T> = std::result::Result<T, ImportError>;

pub fn refuse<T>(reason: impl Into<String>) -> Result<T> {
    Err(ImportError::Refused(reason.into()))
}

pub fn missing(file: &str) -> ImportError {
    ImportError::Refused(format!("it has no {}", file.escape_debug()))
}
