//! Spends one worker's lease: the engine's buffers, then staging, then the hottest experts.

use std::collections::VecDeque;
use std::ops::Range;

use berth_plan::{FULL_STAGING, MIN_STAGING};

use crate::pages::{self, AnonymousCopy, page_size};
use crate::staging::{PIECE, Staging};
use crate::{Error, Registrar, granules};

// One piece is filled while another is copied.
const _: () = assert!(MIN_STAGING == 2 * PIECE as u64);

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
    /// The bytes of the experts that one token uses in one layer; `None` if none is ever uploaded.
    pub uploads: Option<u64>,
    /// Present when a CUDA device reads the experts.
    pub cuda: Option<Registrar>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    pub bytes: u64,
    /// Whether experts are registered with CUDA. Staging always is.
    pub register: bool,
}

/// What is really pinned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pinned {
    pub engine: u64,
    pub staging: u64,
    pub weights: u64,
    /// The part of `weights` that CUDA reads in place.
    pub registered: u64,
    /// Why less is locked or registered than the lease allows.
    pub note: Option<String>,
}

/// How a run of pages is pinned.
#[derive(Debug, Default)]
pub(crate) struct Hold {
    locked: bool,
    pub registered: bool,
    copy: Option<AnonymousCopy>,
}

impl Hold {
    fn is_pinned(&self) -> bool {
        self.locked || self.registered
    }

    fn release(&mut self, pages: &Range<usize>, cuda: Option<&Registrar>) {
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
    lease: Lease,
    pub(crate) staging: Option<(Staging, Hold)>,
    pub(crate) granules: Vec<Range<usize>>,
    pub(crate) holds: Vec<Hold>,
    heat: Vec<f32>,
    /// Granules that are chosen and not yet pinned, hottest first.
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
        let granules = granules::cut(&setup.experts, page_size());
        Self {
            lease: Lease::default(),
            staging: None,
            holds: granules.iter().map(|_| Hold::default()).collect(),
            heat: vec![0.0; granules.len()],
            granules,
            pending: VecDeque::new(),
            uncollapsed: Vec::new(),
            lock_limit: None,
            registration_failure: None,
            try_in_place: setup.cuda.as_ref().is_some_and(Registrar::takes_read_only),
            setup,
        }
    }

    /// The least lease that will do.
    pub fn min_lease(&self) -> u64 {
        self.setup.engine + self.setup.uploads.map_or(0, |_| MIN_STAGING)
    }

    /// The lease that pins everything.
    pub fn max_lease(&self) -> u64 {
        self.setup.engine
            + self.full_staging()
            + self
                .granules
                .iter()
                .map(|pages| pages.len() as u64)
                .sum::<u64>()
    }

    fn full_staging(&self) -> u64 {
        self.setup.uploads.map_or(0, |bytes| {
            bytes
                .next_multiple_of(PIECE as u64)
                .clamp(MIN_STAGING, FULL_STAGING)
        })
    }

    fn staging_for_lease(&self) -> u64 {
        let room = self.lease.bytes.saturating_sub(self.setup.engine);
        self.full_staging().min(room - room % PIECE as u64)
    }

    /// Keeps within `lease` from the moment this returns. Growth happens in [`Self::pin_next`].
    pub fn set_lease(&mut self, lease: Lease) -> Result<(), Error> {
        if lease.bytes < self.min_lease() {
            return Err(Error::LeaseTooSmall {
                floor: self.min_lease(),
                lease: lease.bytes,
            });
        }
        if lease.register != self.lease.register && self.setup.cuda.is_some() {
            self.release_where(|_, _| true);
        }
        // Another lease may suit the driver, so what it refused is offered again.
        if lease != self.lease && self.registration_failure.take().is_some() {
            self.release_where(|_, hold| !hold.registered);
        }
        self.lease = lease;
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
            self.staging = Some((staging, Hold::default()));
        }
        Ok(())
    }

    fn pin_staging(&mut self) {
        let Some((staging, mut hold)) = self.staging.take() else {
            return;
        };
        let pages = staging.pages();
        if let Some(cuda) = self.setup.cuda.as_ref().filter(|_| !hold.registered) {
            // SAFETY: `release_staging` unregisters the pages before it frees them.
            let outcome = unsafe { cuda.register(&pages, false) };
            hold.registered = self.note_registration(outcome);
        }
        hold.locked = hold.locked || pages::lock(&pages).is_ok();
        if !hold.is_pinned() {
            // Staging comes first under the system's limit too.
            self.release_where(|_, _| true);
            self.lock_limit = pages::lock(&pages).err().map(|error| (0, error));
            hold.locked = self.lock_limit.is_none();
            self.choose();
        }
        self.staging = Some((staging, hold));
    }

    fn release_staging(&mut self) {
        if let Some((staging, mut hold)) = self.staging.take() {
            hold.release(&staging.pages(), self.setup.cuda.as_ref());
        }
    }

    /// Takes the heat of spans of expert memory; what is not named is cold. Locks follow it.
    pub fn set_heat(&mut self, spans: impl Iterator<Item = (Range<usize>, f32)>) {
        self.heat = granules::heat(&self.granules, spans);
        self.choose();
    }

    /// Releases the granules that no longer deserve a pin, and queues those that do.
    fn choose(&mut self) {
        let mut budget = self
            .lease
            .bytes
            .saturating_sub(self.setup.engine + self.staging_for_lease());
        if let Some((limit, _)) = self.lock_limit.filter(|_| !self.registers()) {
            budget = budget.min(limit);
        }
        let chosen = granules::choose(
            &self.granules,
            &self.heat,
            |index| self.holds[index].is_pinned(),
            budget,
        );
        let mut keep = vec![false; self.granules.len()];
        chosen.iter().for_each(|&index| keep[index] = true);
        self.release_where(|index, _| !keep[index]);
        self.pending = chosen
            .into_iter()
            .filter(|&index| !self.holds[index].is_pinned())
            .collect();
    }

    fn release_where(&mut self, unwanted: impl Fn(usize, &Hold) -> bool) {
        for (index, hold) in self.holds.iter_mut().enumerate() {
            if unwanted(index, hold) {
                hold.release(&self.granules[index], self.setup.cuda.as_ref());
            }
        }
        let is_kept = |page: &Range<usize>| {
            granules::overlapping(&self.granules, page).all(|index| self.holds[index].locked)
        };
        self.uncollapsed.retain(is_kept);
    }

    fn registers(&self) -> bool {
        self.setup.cuda.is_some() && self.lease.register && self.registration_failure.is_none()
    }

    /// Pins one more granule, so that callers can do other work between. False when none is left.
    pub fn pin_next(&mut self) -> bool {
        let Some(index) = self.pending.pop_front() else {
            return false;
        };
        let pages = self.granules[index].clone();
        if self.setup.backing == Backing::File
            && let Err(error) = pages::set_apart(&pages)
        {
            tracing::warn!("{}", Error::Unreadable(error));
            self.pending.clear();
            return false;
        }
        let mut hold = Hold::default();
        if self.registers() {
            let outcome = self.register(&pages).map(|copy| hold.copy = copy);
            hold.registered = self.note_registration(outcome);
        }
        match pages::lock(&pages) {
            Ok(()) => hold.locked = true,
            // CUDA's pins are not subject to the limit on locks.
            Err(_) if hold.registered => {}
            Err(error) => {
                self.lock_limit = Some((self.bytes_of(Hold::is_pinned), error));
                self.pending.clear();
            }
        }
        // What a device reads in place cannot move.
        if hold.locked && !hold.registered {
            self.want_huge_pages(&[pages]);
        }
        self.holds[index] = hold;
        true
    }

    /// Queues weights for [`Self::collapse_next`], as every granule is once it is locked. They have
    /// to be in memory to stay, since collapsing reads them in.
    pub fn want_huge_pages(&mut self, tensors: &[Range<usize>]) {
        self.uncollapsed.extend(granules::huge_pages(tensors));
    }

    /// Makes one more huge page, which can take milliseconds. False when none is left.
    pub fn collapse_next(&mut self) -> bool {
        self.uncollapsed.pop().inspect(pages::collapse).is_some()
    }

    /// Registers in place where the device allows it, else an anonymous copy at the same address.
    fn register(&mut self, pages: &Range<usize>) -> Result<Option<AnonymousCopy>, Error> {
        let cuda = self.setup.cuda.as_ref().expect("`registers` was checked");
        // SAFETY: by the promise made to `new`, the pages are as `backing` says and outlive their
        // hold, which unregisters them before it drops the copy. They are not locked yet.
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

    fn bytes_of(&self, wanted: impl Fn(&Hold) -> bool) -> u64 {
        self.granules
            .iter()
            .zip(&self.holds)
            .filter(|(_, hold)| wanted(hold))
            .map(|(pages, _)| pages.len() as u64)
            .sum()
    }

    pub fn pinned(&self) -> Pinned {
        let staging = self.staging.as_ref().filter(|(_, hold)| hold.is_pinned());
        let staging = staging.map_or(0, |(staging, _)| staging.pages().len() as u64);
        let (weights, registered) = (
            self.bytes_of(Hold::is_pinned),
            self.bytes_of(|hold| hold.registered),
        );
        let mib = |bytes: u64| bytes >> 20;
        let lock_note = self.lock_limit.map(|(_, error)| {
            format!(
                "The system let this model lock {} MiB of its {} MiB lease ({error}). Raise LimitMEMLOCK \
                 in the unit, or `ulimit -l` in a shell.",
                mib(staging + weights),
                mib(self.lease.bytes)
            )
        });
        let registration_note = self.registration_failure.as_ref().map(|cause| {
            format!(
                "Registration failed after {} MiB ({cause}), so other uploads go through staging. Lower \
                 `pin_cap`, or set `register = false`.",
                mib(registered)
            )
        });
        let note = lock_note
            .into_iter()
            .chain(registration_note)
            .reduce(|first, second| first + " " + &second);
        Pinned {
            engine: self.setup.engine,
            staging,
            weights,
            registered,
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
