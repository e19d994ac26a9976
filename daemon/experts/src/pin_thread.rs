//! The one owner of the pins: a thread that locks memory, uploads experts and saves heat. It shares
//! no lock with anyone and publishes its figures, so no decode step waits for a disk or an upload.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use berth_api::PinnedBy;
use berth_ggml::{Backend, Tensor};
use berth_pin::{Lease, Pins};
use berth_plan::PinDemand;
use berth_protocol::{Event, LiveSettings, PinStats};

use crate::cache::Move;
use crate::heat::Heat;
use crate::heat_file::HeatFile;
use crate::weights::Weights;
use crate::{Error, Result, bank};

const SAVE_EVERY: Duration = Duration::from_secs(60);
/// How long memory is pinned at a stretch.
const PIN_BURST: Duration = Duration::from_millis(1);
/// Between two bursts while steps run. Their threads have a core each, and all wait for one that
/// loses it.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
/// How long the figures may lag, and the end of the steps go unnoticed.
const POLL: Duration = Duration::from_millis(200);

pub(crate) enum Message {
    Update(LiveSettings),
    Follow(Snapshot),
    /// Into the cache. It waits behind every other message.
    Upload(Move),
    /// Experts with their slots, the tensors and the queue that they go to, and who waits for them.
    Stream(
        Vec<(usize, usize)>,
        Vec<Tensor>,
        Arc<Backend>,
        Sender<Result<()>>,
    ),
    Stop,
}

/// The way to the thread, from any other. It may be used before the executor has started.
#[derive(Clone)]
pub struct PinControl {
    inbox: Sender<Message>,
    frozen: Arc<AtomicBool>,
    busy: Arc<AtomicBool>,
}

/// The thread's own end, which goes to [`crate::Executor::start`].
pub struct PinInbox {
    pub(crate) control: PinControl,
    pub(crate) live: LiveSettings,
    messages: Receiver<Message>,
    publish: Box<dyn Fn(Event) + Send>,
}

impl PinControl {
    /// `publish` gets the figures as they change, and a failure that the worker cannot outlive.
    pub fn new(live: LiveSettings, publish: impl Fn(Event) + Send + 'static) -> (Self, PinInbox) {
        let (inbox, messages) = mpsc::channel();
        let (frozen, busy) = (Arc::new(live.frozen.into()), Arc::default());
        let control = Self {
            inbox,
            frozen,
            busy,
        };
        let publish = Box::new(publish);
        (
            control.clone(),
            PinInbox {
                control,
                live,
                messages,
                publish,
            },
        )
    }

    /// [`Event::Updated`] follows once the pins are within the lease.
    pub fn update(&self, live: LiveSettings) {
        self.frozen.store(live.frozen, Ordering::Relaxed);
        self.send(Message::Update(live));
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.load(Ordering::Relaxed)
    }

    /// While there are steps to run, pinning goes on only slowly.
    pub(crate) fn set_busy(&self, busy: bool) {
        self.busy.store(busy, Ordering::Relaxed);
    }

    /// Copies each expert to its slot, and waits until all are whole.
    pub(crate) fn stream(
        &self,
        experts: Vec<(usize, usize)>,
        bank: &[Tensor],
        queue: &Arc<Backend>,
    ) -> Result<()> {
        let (done, outcome) = mpsc::channel();
        self.send(Message::Stream(experts, bank.to_vec(), queue.clone(), done));
        outcome.recv().map_err(|_| Error::NotStarted)?
    }

    pub(crate) fn send(&self, message: Message) {
        // The thread is gone only once the executor is.
        let _ = self.inbox.send(message);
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

pub(crate) fn lease(live: LiveSettings) -> Lease {
    Lease {
        bytes: live.lease,
        register: live.register,
    }
}

/// The weights and the banks must outlive it.
pub(crate) struct PinThread {
    pub pins: Pins,
    pub inbox: PinInbox,
    pub weights: Weights,
    /// The tensors of each bank.
    pub banks: Vec<Vec<Tensor>>,
    /// Hears of each upload that has ended, and whether it is whole.
    pub uploaded: Sender<(Move, bool)>,
    pub heat_file: Option<HeatFile>,
    pub published: Option<PinStats>,
}

impl PinThread {
    pub(crate) fn run(mut self) {
        let (mut uploads, mut unsaved) = (VecDeque::new(), None);
        let [mut pin_at, mut publish_at, mut saved_at] = [Instant::now(); 3];
        loop {
            let wait = match uploads.is_empty() {
                true => pin_at.saturating_duration_since(Instant::now()),
                false => Duration::ZERO,
            };
            match self.inbox.messages.recv_timeout(wait) {
                Ok(Message::Update(live)) => self.update(live),
                Ok(Message::Follow(snapshot)) => {
                    snapshot.aim(&mut self.pins, &self.weights);
                    unsaved = Some(snapshot.heat);
                }
                Ok(Message::Upload(upload)) => uploads.push_back(upload),
                Ok(Message::Stream(experts, bank, queue, done)) => {
                    let pins = &mut self.pins;
                    let _ = done.send(bank::upload(
                        &self.weights,
                        &experts,
                        &bank,
                        pins,
                        Some(&queue),
                    ));
                }
                Ok(Message::Stop) => return self.save(unsaved),
                Err(_) => uploads
                    .pop_front()
                    .into_iter()
                    .for_each(|it| self.upload(it)),
            }
            if Instant::now() >= pin_at {
                let pause = self.pin();
                pin_at = Instant::now() + pause;
                if pause == POLL || Instant::now() >= publish_at {
                    self.publish();
                    publish_at = Instant::now() + POLL;
                }
            }
            if saved_at.elapsed() >= SAVE_EVERY {
                self.save(unsaved.take());
                saved_at = Instant::now();
            }
        }
    }

    /// Sends the figures if they have changed.
    pub(crate) fn publish(&mut self) {
        let stats = self.stats();
        if self.published.replace(stats.clone()) != self.published {
            (self.inbox.publish)(Event::Pins(stats));
        }
    }

    fn stats(&self) -> PinStats {
        let pinned = self.pins.pinned();
        PinStats {
            pinned: PinnedBy {
                weights: pinned.weights,
                staging: pinned.staging,
                engine: pinned.engine,
            },
            demand: PinDemand {
                min: self.pins.min_lease(),
                max: self.pins.max_lease(),
            },
            note: pinned.note,
        }
    }

    fn update(&mut self, live: LiveSettings) {
        (self.inbox.publish)(match self.pins.set_lease(lease(live)) {
            Ok(()) => Event::Updated(self.published.insert(self.stats()).clone()),
            Err(error) => Event::Failed(error.to_string()),
        });
    }

    /// Pins for one burst, and gives the time until the next. Huge pages wait for an idle moment,
    /// since making one stops every thread that reads it.
    fn pin(&mut self) -> Duration {
        let is_busy = self.inbox.control.busy.load(Ordering::Relaxed);
        let end = Instant::now() + PIN_BURST;
        while self.pins.pin_next() || (!is_busy && self.pins.collapse_next()) {
            if Instant::now() >= end {
                return if is_busy { BUSY_PAUSE } else { Duration::ZERO };
            }
        }
        POLL
    }

    fn upload(&mut self, upload: Move) {
        let (experts, bank) = ([(upload.expert, upload.slot)], &self.banks[upload.pool]);
        let outcome = bank::upload(&self.weights, &experts, bank, &mut self.pins, None)
            .inspect_err(|error| tracing::warn!("an expert stays on the host: {error}"));
        let _ = self.uploaded.send((upload, outcome.is_ok()));
    }

    fn save(&mut self, heat: Option<Heat>) {
        if let Some((file, heat)) = self.heat_file.as_mut().zip(heat)
            && let Err(error) = file.save(&heat)
        {
            tracing::warn!("cannot save expert heat: {error}");
        }
    }
}
