//! The background thread that uploads experts, moves the pins and saves heat, so that no step
//! waits for any of it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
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
/// Between two granules, so that others get the lock.
const PIN_PAUSE: Duration = Duration::from_micros(100);
/// How long a larger lease may go unnoticed.
const IDLE_PAUSE: Duration = Duration::from_millis(200);

/// The executor's settings and pins, for use from any thread.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    /// Gone once the executor has stopped, since the model's memory goes next.
    pins: Mutex<Option<Pins>>,
    frozen: AtomicBool,
}

impl Handle {
    pub(crate) fn new(pins: Pins, frozen: bool) -> Self {
        Self(Arc::new(Shared {
            pins: Mutex::new(Some(pins)),
            frozen: frozen.into(),
        }))
    }

    fn try_with_pins<T>(&self, work: impl FnOnce(&mut Pins) -> T) -> Option<T> {
        self.0
            .pins
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .as_mut()
            .map(work)
    }

    pub(crate) fn with_pins<T>(&self, work: impl FnOnce(&mut Pins) -> T) -> T {
        self.try_with_pins(work).expect("the executor is running")
    }

    /// Keeps within the lease from the moment this returns, and grows into it in the background.
    pub fn set_lease(&self, lease: Lease) -> Result<()> {
        Ok(self
            .try_with_pins(|pins| pins.set_lease(lease))
            .unwrap_or(Ok(()))?)
    }

    pub fn set_frozen(&self, frozen: bool) {
        self.0.frozen.store(frozen, Ordering::Relaxed);
    }

    pub fn is_frozen(&self) -> bool {
        self.0.frozen.load(Ordering::Relaxed)
    }

    pub fn pinned(&self) -> Pinned {
        self.try_with_pins(|pins| pins.pinned()).unwrap_or_default()
    }

    /// The least lease that will do, and the one that pins everything.
    pub fn pin_demand(&self) -> (u64, u64) {
        self.try_with_pins(|pins| (pins.floor(), pins.want()))
            .unwrap_or_default()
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
        *self
            .handle
            .0
            .pins
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = None;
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
        loop {
            let pinning = self.handle.with_pins(Pins::pin_next);
            match tasks.recv_timeout(if pinning { PIN_PAUSE } else { IDLE_PAUSE }) {
                Ok(Task::Upload(upload)) => drop(uploaded.send((upload, self.upload(upload)))),
                Ok(Task::Follow(snapshot)) => {
                    self.handle
                        .with_pins(|pins| snapshot.aim(pins, &self.weights));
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
