//! Spends one worker's lease: the engine's buffers, then staging, then the hottest experts.

use std::collections::VecDeque;
use std::ops::Range;

use berth_api::PinnedBy;
use berth_plan::{FULL_STAGING, MIN_STAGING, PinDemand};
use berth_protocol::PinStats;

use crate::pages::{self, AnonymousCopy, page_size};
use crate::staging::{MAX_COPY, Staging};
use crate::{CudaRegistry, Error, chunks};

// One half is filled while the other is copied.
const _: () = assert!(MIN_STAGING == 2 * MAX_COPY as u64);

/// What holds the experts on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Shared, read-only mappings of files.
    File,
    Anonymous,
}

#[derive(Debug)]
pub struct PinSetup {
    /// The addresses of the experts' tensors.
    pub experts: Vec<Range<usize>>,
    pub backing: Backing,
    /// What the engine has locked by itself.
    pub engine: u64,
    /// A limit on the bytes of experts, whatever the lease.
    pub most_experts: Option<u64>,
    /// The bytes of the experts that one token uses in one layer; `None` if none is ever uploaded.
    pub uploads: Option<u64>,
    /// Present when a CUDA device reads the experts.
    pub cuda: Option<CudaRegistry>,
}

/// How a run of pages is pinned.
#[derive(Debug, Default)]
pub(crate) struct PinState {
    locked: bool,
    pub registered: bool,
    copy: Option<AnonymousCopy>,
}

impl PinState {
    pub fn is_pinned(&self) -> bool {
        self.locked || self.registered
    }

    fn release(&mut self, pages: &Range<usize>, cuda: Option<&CudaRegistry>) {
        if let Some(Err(error)) = cuda
            .filter(|_| self.registered)
            .map(|cuda| cuda.unregister(pages))
        {
            tracing::warn!("cannot unregister {} bytes: {error}", pages.len());
        }
        if self.locked {
            pages::unlock(pages);
        }
        *self = Self::default();
    }
}

#[derive(Debug)]
pub struct Pins {
    setup: PinSetup,
    lease: u64,
    /// Whether experts are registered with CUDA. Staging always is.
    register: bool,
    pub(crate) staging: Option<(Staging, PinState)>,
    pub(crate) chunks: Vec<Range<usize>>,
    pub(crate) states: Vec<PinState>,
    heat: Vec<f32>,
    /// Chunks that are chosen and not yet pinned, hottest first.
    pending: VecDeque<usize>,
    /// Huge pages' worth of weights that may still lie in small ones.
    uncollapsed: Vec<Range<usize>>,
    /// The bytes of experts at which the system refused to lock more, and why.
    lock_limit: Option<(u64, nix::Error)>,
    registration_failure: Option<String>,
    /// Cleared when registering the file's own pages fails although the device claims to allow it.
    try_in_place: bool,
}

impl Pins {
    /// Pins nothing until it has a lease.
    ///
    /// # Safety
    /// The experts' memory is as `backing` says, is never written, and outlives this value.
    pub unsafe fn new(mut setup: PinSetup) -> Self {
        setup.engine = setup.engine.next_multiple_of(page_size() as u64);
        let chunks = chunks::cut(&setup.experts, page_size());
        Self {
            lease: 0,
            register: false,
            staging: None,
            states: chunks.iter().map(|_| PinState::default()).collect(),
            heat: vec![0.0; chunks.len()],
            chunks,
            pending: VecDeque::new(),
            uncollapsed: Vec::new(),
            lock_limit: None,
            registration_failure: None,
            try_in_place: setup
                .cuda
                .as_ref()
                .is_some_and(CudaRegistry::takes_read_only),
            setup,
        }
    }

    /// The least lease that will do.
    fn min_lease(&self) -> u64 {
        self.setup.engine + self.setup.uploads.map_or(0, |_| MIN_STAGING)
    }

    /// The lease that pins everything.
    pub fn max_lease(&self) -> u64 {
        self.setup.engine + self.full_staging() + self.pinnable()
    }

    fn pinnable(&self) -> u64 {
        (self.bytes_of(|_| true)).min(self.setup.most_experts.unwrap_or(u64::MAX))
    }

    fn full_staging(&self) -> u64 {
        self.setup.uploads.map_or(0, |bytes| {
            bytes
                .next_multiple_of(MAX_COPY as u64)
                .clamp(MIN_STAGING, FULL_STAGING)
        })
    }

    fn staging_for_lease(&self) -> u64 {
        let room = self.lease.saturating_sub(self.setup.engine);
        self.full_staging().min(room - room % MAX_COPY as u64)
    }

    /// Keeps within `lease` from the moment this returns. Growth happens in [`Self::pin_next`].
    pub fn set_lease(&mut self, lease: u64, register: bool) -> Result<(), Error> {
        let min = self.min_lease();
        if lease < min {
            return Err(Error::LeaseTooSmall { min, lease });
        }
        if register != self.register && self.setup.cuda.is_some() {
            self.release_where(|_, _| true);
        }
        // Another lease may suit the driver, so what it refused is offered again.
        let is_new = (lease, register) != (self.lease, self.register);
        if is_new && self.registration_failure.take().is_some() {
            self.release_where(|_, state| !state.registered);
        }
        (self.lease, self.register) = (lease, register);
        self.lock_limit = None;
        self.choose();
        self.resize_staging()?;
        self.pin_staging();
        Ok(())
    }

    fn resize_staging(&mut self) -> Result<(), Error> {
        let bytes = self.staging_for_lease() as usize;
        let present = self.staging.as_ref().map(|(staging, _)| staging.pages());
        if present.map_or(0, |pages| pages.len()) != bytes {
            let staging = Staging::new(bytes).map_err(Error::Staging)?;
            self.release_staging();
            self.staging = Some((staging, PinState::default()));
        }
        Ok(())
    }

    fn pin_staging(&mut self) {
        let Some((staging, mut state)) = self.staging.take() else {
            return;
        };
        let pages = staging.pages();
        if let Some(cuda) = self.setup.cuda.as_ref().filter(|_| !state.registered) {
            // SAFETY: `release_staging` unregisters the pages before it frees them.
            let outcome = unsafe { cuda.register(&pages, false) };
            state.registered = self.note_registration(outcome);
        }
        state.locked = state.locked || pages::lock(&pages).is_ok();
        if !state.is_pinned() {
            // Staging comes first under the system's limit too.
            self.release_where(|_, _| true);
            self.lock_limit = pages::lock(&pages).err().map(|error| (0, error));
            state.locked = self.lock_limit.is_none();
            self.choose();
        }
        self.staging = Some((staging, state));
    }

    fn release_staging(&mut self) {
        if let Some((staging, mut state)) = self.staging.take() {
            state.release(&staging.pages(), self.setup.cuda.as_ref());
        }
    }

    /// Takes the heat of spans of expert memory; what is not named is cold. Locks follow it.
    pub fn set_heat(&mut self, spans: impl Iterator<Item = (Range<usize>, f32)>) {
        self.heat = chunks::heat(&self.chunks, spans);
        self.choose();
    }

    /// Releases the chunks that no longer deserve a pin, and queues those that do.
    fn choose(&mut self) {
        let mut budget = self
            .lease
            .saturating_sub(self.setup.engine + self.staging_for_lease())
            .min(self.pinnable());
        if let Some((limit, _)) = self.lock_limit.filter(|_| !self.registers()) {
            budget = budget.min(limit);
        }
        let chosen = chunks::choose(
            &self.chunks,
            &self.heat,
            |index| self.states[index].is_pinned(),
            budget,
        );
        let mut keep = vec![false; self.chunks.len()];
        chosen.iter().for_each(|&index| keep[index] = true);
        self.release_where(|index, _| !keep[index]);
        self.pending = chosen
            .into_iter()
            .filter(|&index| !self.states[index].is_pinned())
            .collect();
    }

    fn release_where(&mut self, unwanted: impl Fn(usize, &PinState) -> bool) {
        for (index, state) in self.states.iter_mut().enumerate() {
            if unwanted(index, state) {
                state.release(&self.chunks[index], self.setup.cuda.as_ref());
            }
        }
        let is_kept = |page: &Range<usize>| {
            chunks::overlapping(&self.chunks, page).all(|index| self.states[index].locked)
        };
        self.uncollapsed.retain(is_kept);
    }

    fn registers(&self) -> bool {
        self.setup.cuda.is_some() && self.register && self.registration_failure.is_none()
    }

    /// Pins one more chunk, so that callers can do other work between. False when none is left.
    pub fn pin_next(&mut self) -> bool {
        let Some(index) = self.pending.pop_front() else {
            return false;
        };
        let pages = self.chunks[index].clone();
        if self.setup.backing == Backing::File
            && let Err(error) = pages::split_folios(&pages)
        {
            tracing::warn!("{}", Error::Unreadable(error));
            self.pending.clear();
            return false;
        }
        let mut state = PinState::default();
        if self.registers() {
            let outcome = self.register(&pages).map(|copy| state.copy = copy);
            state.registered = self.note_registration(outcome);
        }
        match pages::lock(&pages) {
            Ok(()) => state.locked = true,
            // CUDA's pins are not subject to the limit on locks.
            Err(_) if state.registered => {}
            Err(error) => {
                self.lock_limit = Some((self.bytes_of(PinState::is_pinned), error));
                self.pending.clear();
            }
        }
        // What a device reads in place cannot move.
        if state.locked && !state.registered {
            self.queue_huge_pages(&[pages]);
        }
        self.states[index] = state;
        true
    }

    /// Queues weights for [`Self::collapse_next`], as every chunk is once it is locked. They have
    /// to be in memory to stay, since collapsing reads them in.
    pub fn queue_huge_pages(&mut self, tensors: &[Range<usize>]) {
        self.uncollapsed.extend(chunks::huge_pages(tensors));
    }

    /// Makes one more huge page, which can take milliseconds. False when none is left.
    pub fn collapse_next(&mut self) -> bool {
        self.uncollapsed.pop().inspect(pages::collapse).is_some()
    }

    /// Registers in place where the device allows it, else an anonymous copy at the same address.
    fn register(&mut self, pages: &Range<usize>) -> Result<Option<AnonymousCopy>, Error> {
        let cuda = self.setup.cuda.as_ref().expect("`registers` was checked");
        // SAFETY: by the promise made to `new`, the pages are as `backing` says and outlive their
        // state, which unregisters them before it drops the copy. They are not locked yet.
        unsafe {
            if self.setup.backing == Backing::Anonymous {
                return cuda.register(pages, false).map(|()| None);
            }
            if self.try_in_place {
                match cuda.register(pages, true) {
                    Ok(()) => return Ok(None),
                    Err(error) => tracing::info!(
                        "cannot register the file's own pages ({error}); registering copies"
                    ),
                }
                self.try_in_place = false;
            }
            let copy = AnonymousCopy::over(pages.clone()).map_err(Error::Unreadable)?;
            cuda.register(pages, false).map(|()| Some(copy))
        }
    }

    fn note_registration(&mut self, outcome: Result<(), Error>) -> bool {
        outcome
            .inspect_err(|error| {
                tracing::warn!("registration failed: {error}");
                self.registration_failure = Some(error.to_string());
            })
            .is_ok()
    }

    fn bytes_of(&self, wanted: impl Fn(&PinState) -> bool) -> u64 {
        self.chunks
            .iter()
            .zip(&self.states)
            .filter(|(_, state)| wanted(state))
            .map(|(pages, _)| pages.len() as u64)
            .sum()
    }

    /// The bytes of experts that CUDA reads in place.
    pub fn registered(&self) -> u64 {
        self.bytes_of(|state| state.registered)
    }

    /// What is really pinned, and why that is less than the lease allows.
    pub fn stats(&self) -> PinStats {
        let staging = self.staging.as_ref().filter(|(_, state)| state.is_pinned());
        let staging = staging.map_or(0, |(staging, _)| staging.pages().len() as u64);
        let (weights, engine) = (self.bytes_of(PinState::is_pinned), self.setup.engine);
        let mib = |bytes: u64| bytes >> 20;
        let lock_note = self.lock_limit.map(|(_, error)| {
            format!(
                "The system let this model lock {} MiB of its {} MiB lease ({error}). Raise LimitMEMLOCK \
                 in the unit, or `ulimit -l` in a shell.",
                mib(staging + weights),
                mib(self.lease)
            )
        });
        let registration_note = self.registration_failure.as_ref().map(|cause| {
            format!(
                "Registration failed after {} MiB ({cause}), so other uploads go through staging. Lower \
                 `pin_cap`, or set `register = false`.",
                mib(self.registered())
            )
        });
        let note = lock_note
            .into_iter()
            .chain(registration_note)
            .reduce(|first, second| first + " " + &second);
        let (min, max) = (self.min_lease(), self.max_lease());
        PinStats {
            pinned: PinnedBy {
                weights,
                staging,
                engine,
            },
            demand: PinDemand { min, max },
            note,
        }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        self.release_where(|_, _| true);
        self.release_staging();
    }
}
