//! Finds out whether the engine can build a model with a quantised KV cache.
//!
//! That adds nodes to the graph, and the engine aborts where they pass its own budget, as with
//! Granite. So a copy of the process tries it, beside the survey itself.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use berth_plan::{BATCH, ContextLength, KvType, Survey};
use berth_protocol::{HostKernels, ModelSpec};

use crate::Error;
use crate::survey::survey;

pub struct KvTrial(UnixStream);

fn with_kv(spec: &ModelSpec, kv: KvType) -> ModelSpec {
    let mut spec = spec.clone();
    (spec.settings.kv, spec.settings.context) = (kv, ContextLength::Tokens(BATCH));
    spec.kernels = HostKernels::Ggml;
    spec
}

impl KvTrial {
    /// The process must have no other thread yet.
    pub fn start(spec: &ModelSpec) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut ours = Some(ours);
        berth_sandbox::fork(theirs, |mut socket| {
            drop(ours.take());
            // An abort here is an answer, and nothing for the log.
            let _ = File::create("/dev/null").map(nix::unistd::dup2_stderr);
            // Every quantised type has the same graph, and blocks of the same length.
            if survey(&with_kv(spec, KvType::Q8_0)).is_ok() {
                let _ = socket.write_all(&[1]);
            }
        })?;
        Ok(Self(ours.expect("only the copy takes it")))
    }

    /// The survey, with no sample of a type that cannot be built.
    pub fn survey(mut self, spec: &ModelSpec) -> Result<Survey, Error> {
        let mut passes = || self.0.read_exact(&mut [0]).is_ok();
        match spec.settings.kv {
            KvType::F16 => {
                let mut found = survey(spec)?;
                if !passes() {
                    found.samples.retain(|sample| sample.kv == KvType::F16);
                }
                Ok(found)
            }
            _ if passes() => survey(spec),
            // Any other fault of the file comes first.
            kv => survey(&with_kv(spec, KvType::F16)).and(Err(Error::Kv(kv))),
        }
    }
}
