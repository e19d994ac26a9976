//! The background thread that uploads experts, moves the pins and saves heat, so that no step
//! waits for any of it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use berth_pin::{Lease, Pinned, Pins};

use crate::cache::Move;
use crate::heat::Heat;
use crate::heat_file::HeatFile;
use crate::tensor::Tensor;
use crate::weights::Weights;
use crate::{Result, bank};

const SAVE_EVERY: Duration = Duration::from_secs(60);
/// How long granules are pinned at a stretch.
const PIN_BURST: Duration = Duration::from_millis(1);
/// Between two bursts, so that others get the lock.
const PIN_PAUSE: Duration = Duration::from_micros(100);
/// The same while steps run. Their threads have a core each, and all wait for one that loses it.
const BUSY_PIN_PAUSE: Duration = Duration::from_millis(50);
/// How long a larger lease, or a change of heat, may go unnoticed.
const IDLE_PAUSE: Duration = Duration::from_millis(200);

/// The executor's settings and pins, for use from any thread.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    /// Gone once the executor has stopped, since the model's memory goes next.
    pins: Mutex<Option<Pins>>,
    /// As of the last change. Reading it never waits for a disk or a device, as the pins may.
    pinned: Mutex<Pinned>,
    demand: (u64, u64),
    frozen: AtomicBool,
    busy: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Handle {
    pub(crate) fn new(pins: Pins, frozen: bool) -> Self {
        Self(Arc::new(Shared {
            pinned: Mutex::new(pins.pinned()),
            demand: (pins.floor(), pins.want()),
            pins: Mutex::new(Some(pins)),
            frozen: frozen.into(),
            busy: false.into(),
        }))
    }

    /// For work that locks and unlocks nothing.
    pub(crate) fn with_pins<T>(&self, work: impl FnOnce(&mut Pins) -> T) -> T {
        work(
            lock(&self.0.pins)
                .as_mut()
                .expect("the executor is running"),
        )
    }

    /// `None` once the executor has stopped.
    fn change_pins<T>(&self, change: impl FnOnce(&mut Pins) -> T) -> Option<T> {
        lock(&self.0.pins).as_mut().map(|pins| {
            let outcome = change(pins);
            let pinned = pins.pinned();
            *lock(&self.0.pinned) = pinned;
            outcome
        })
    }

    /// Keeps within the lease from the moment this returns, and grows into it in the background.
    pub fn set_lease(&self, lease: Lease) -> Result<()> {
        Ok(self
            .change_pins(|pins| pins.set_lease(lease))
            .unwrap_or(Ok(()))?)
    }

    pub fn set_frozen(&self, frozen: bool) {
        self.0.frozen.store(frozen, Ordering::Relaxed);
    }

    pub fn is_frozen(&self) -> bool {
        self.0.frozen.load(Ordering::Relaxed)
    }

    /// While there are steps to run, pinning goes on only slowly.
    pub fn set_busy(&self, busy: bool) {
        self.0.busy.store(busy, Ordering::Relaxed);
    }

    pub fn pinned(&self) -> Pinned {
        lock(&self.0.pinned).clone()
    }

    /// The least lease that will do, and the one that pins everything.
    pub fn pin_demand(&self) -> (u64, u64) {
        self.0.demand
    }
}

/// Heat, and which experts a device holds.
pub(crate) struct Snapshot {
    pub heat: Heat,
    pub on_device: Vec<bool>,
}

impl Snapshot {
    /// The host's experts, hottest first, and only then those that it merely keeps a copy of.
    pub(crate) fn aim(&self, pins: &mut Pins, weights: &Weights) {
        const UNUSED_SO_FAR: f32 = 1e-6;
        let rates = (0..weights.layers.len()).flat_map(|layer| self.heat.lasting(layer).0);
        let on_host = rates
            .enumerate()
            .filter(|(expert, _)| !self.on_device[*expert]);
        pins.set_heat(on_host.flat_map(|(expert, rate)| {
            weights
                .spans(expert)
                .map(move |span| (span, rate + UNUSED_SO_FAR))
        }));
    }
}

pub(crate) enum Task {
    Upload(Move),
    Follow(Snapshot),
}

pub(crate) struct Mover {
    tasks: Option<Sender<Task>>,
    /// Each upload that has ended, and whether it is whole.
    pub uploaded: Receiver<(Move, bool)>,
    thread: Option<JoinHandle<()>>,
    handle: Handle,
}

impl Mover {
    /// `pools` holds the tensors of each hot bank. They and the weights must outlive the mover.
    pub(crate) fn start(
        weights: Weights,
        pools: Vec<Vec<Tensor>>,
        handle: Handle,
        file: Option<HeatFile>,
    ) -> Self {
        let ((tasks, inbox), (outbox, uploaded)) = (mpsc::channel(), mpsc::channel());
        let chores = Chores {
            weights,
            pools,
            handle: handle.clone(),
            file,
            unsaved: None,
            saved_at: Instant::now(),
        };
        let thread = std::thread::Builder::new()
            .name("mover".into())
            .spawn(move || chores.run(&inbox, &outbox))
            .expect("the system has room for a thread");
        Self {
            tasks: Some(tasks),
            uploaded,
            thread: Some(thread),
            handle,
        }
    }

    pub(crate) fn send(&self, task: Task) {
        let sent = self
            .tasks
            .as_ref()
            .is_some_and(|tasks| tasks.send(task).is_ok());
        assert!(sent, "the mover's thread has died");
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        self.tasks = None;
        let _ = self.thread.take().map(JoinHandle::join);
        *lock(&self.handle.0.pins) = None;
        *lock(&self.handle.0.pinned) = Pinned::default();
    }
}

struct Chores {
    weights: Weights,
    pools: Vec<Vec<Tensor>>,
    handle: Handle,
    file: Option<HeatFile>,
    unsaved: Option<Heat>,
    saved_at: Instant,
}

impl Chores {
    fn run(mut self, tasks: &Receiver<Task>, uploaded: &Sender<(Move, bool)>) {
        let mut pin_at = Instant::now();
        loop {
            if Instant::now() >= pin_at {
                let pause = self.pin();
                pin_at = Instant::now() + pause;
            }
            match tasks.recv_timeout(pin_at.saturating_duration_since(Instant::now())) {
                Ok(Task::Upload(upload)) => drop(uploaded.send((upload, self.upload(upload)))),
                Ok(Task::Follow(snapshot)) => {
                    self.handle
                        .change_pins(|pins| snapshot.aim(pins, &self.weights));
                    self.unsaved = Some(snapshot.heat);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.save(),
            }
            if self.saved_at.elapsed() >= SAVE_EVERY {
                self.save();
            }
        }
    }

    /// Pins for one burst, and gives the time until the next. Huge pages wait for an idle moment,
    /// since making one stops every thread that reads it.
    fn pin(&self) -> Duration {
        let is_busy = self.handle.0.busy.load(Ordering::Relaxed);
        let more = self.handle.change_pins(|pins| {
            let end = Instant::now() + PIN_BURST;
            while pins.pin_next() || (!is_busy && pins.collapse_next()) {
                if Instant::now() >= end {
                    return true;
                }
            }
            false
        });
        match (more, is_busy) {
            (Some(true), false) => PIN_PAUSE,
            (Some(true), true) => BUSY_PIN_PAUSE,
            _ => IDLE_PAUSE,
        }
    }

    fn upload(&self, Move { expert, pool, slot }: Move) -> bool {
        let outcome = self.handle.with_pins(|pins| {
            bank::upload(
                &self.weights,
                &[(expert, slot)],
                &self.pools[pool],
                pins,
                None,
            )
        });
        outcome
            .inspect_err(|error| tracing::warn!("an expert stays on the host: {error}"))
            .is_ok()
    }

    fn save(&mut self) {
        self.saved_at = Instant::now();
        if let Some((file, heat)) = self.file.as_mut().zip(self.unsaved.take())
            && let Err(error) = file.save(&heat)
        {
            tracing::warn!("cannot save expert heat: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use berth_pin::{Backing, PinSetup};

    use super::*;

    #[test]
    fn the_figures_can_be_read_while_the_pins_are_at_work() {
        let setup = PinSetup {
            experts: Vec::new(),
            backing: Backing::Anonymous,
            engine: 1 << 20,
            uploads: None,
            cuda: None,
        };
        // SAFETY: there are no experts.
        let handle = Handle::new(unsafe { Pins::new(setup) }, false);
        let (reader, (send, figures)) = (handle.clone(), mpsc::channel());
        let read = handle.with_pins(|_| {
            std::thread::spawn(move || send.send((reader.pinned().engine, reader.pin_demand().0)));
            figures.recv_timeout(Duration::from_secs(60))
        });
        assert_eq!(read, Ok((1 << 20, 1 << 20)));
    }
}
