//! What berth's own kernels can run on this processor, for a survey to note.

use berth_ggml::sys;
use berth_kernels::Instructions;

use crate::recipe::{self, HostKernels};

impl HostKernels {
    /// The instruction set of berth's kernels. `None` where ggml's are used throughout.
    pub fn instruction_set(self) -> Option<&'static str> {
        self.instructions().map(Instructions::name)
    }

    /// Whether berth's kernels multiply by matrices of this type.
    pub fn covers(self, kind: sys::ggml_type) -> bool {
        self.instructions().is_some() && recipe::format(kind).is_some()
    }
}
