//! A thread that locks memory, uploads experts into the cache and saves heat. It takes
//! messages and publishes its figures, so no decode step waits for a disk or an upload.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use berth_ggml::Tensor;
use berth_pin::Pins;
use berth_protocol::{LiveSettings, PinStats, WorkerEvent};

use crate::cache::Upload;
use crate::heat::Heat;
use crate::heat_file::HeatFile;
use crate::slot_buffer;
use crate::weights::ExpertWeights;

const SAVE_EVERY: Duration = Duration::from_secs(60);
/// How long memory is pinned at a stretch.
const PIN_BURST: Duration = Duration::from_millis(1);
/// How long the figures may lag, and the end of the steps go unnoticed.
const POLL: Duration = Duration::from_millis(200);

pub(crate) enum Message {
    Update(LiveSettings),
    /// With, for each expert, whether a device holds it.
    Heat(Heat, Vec<bool>),
    /// Into the cache. It waits behind every other message.
    Upload(Upload),
    Stop,
}

/// The way to the thread, from any other. It may be used before the executor has started.
#[derive(Clone)]
pub struct PinControl {
    sender: Sender<Message>,
    frozen: Arc<AtomicBool>,
    busy: Arc<AtomicBool>,
}

/// The thread's own end, which goes to [`crate::Executor::start`].
pub struct PinInbox {
    pub(crate) control: PinControl,
    pub(crate) live: LiveSettings,
    messages: Receiver<Message>,
    publish: Box<dyn Fn(WorkerEvent) + Send>,
}

impl PinControl {
    /// `publish` gets the figures as they change, and a failure that the worker cannot outlive.
    pub fn new(
        live: LiveSettings,
        publish: impl Fn(WorkerEvent) + Send + 'static,
    ) -> (Self, PinInbox) {
        let (sender, messages) = mpsc::channel();
        let control = Self {
            sender,
            frozen: Arc::new(live.frozen.into()),
            busy: Arc::default(),
        };
        let inbox = PinInbox {
            control: control.clone(),
            live,
            messages,
            publish: Box::new(publish),
        };
        (control, inbox)
    }

    /// [`WorkerEvent::Updated`] follows once the pins are within the lease.
    pub fn update(&self, live: LiveSettings) {
        self.frozen.store(live.frozen, Ordering::Relaxed);
        self.send(Message::Update(live));
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.load(Ordering::Relaxed)
    }

    /// While there are steps to run, pins stay as they are: a driver may stall the card to move one.
    pub(crate) fn set_busy(&self, busy: bool) {
        self.busy.store(busy, Ordering::Relaxed);
    }

    pub(crate) fn send(&self, message: Message) {
        // The thread is gone only once the executor is.
        let _ = self.sender.send(message);
    }
}

/// The experts that only the host holds are pinned first, hottest first, and then the others.
pub(crate) fn set_pin_order(
    pins: &mut Pins,
    weights: &ExpertWeights,
    heat: &Heat,
    on_device: &[bool],
) {
    const UNUSED_SO_FAR: f32 = 1e-6;
    let rates = (0..weights.layers.len()).flat_map(|layer| heat.lasting(layer).0);
    let on_host = rates.enumerate().filter(|&(expert, _)| !on_device[expert]);
    pins.set_heat(on_host.flat_map(|(expert, rate)| {
        (weights.spans(expert)).map(move |span| (span, rate + UNUSED_SO_FAR))
    }));
}

/// The weights and the slot buffers must outlive it.
pub(crate) struct PinThread {
    /// A prefill's stream holds them while it copies.
    pub pins: Arc<Mutex<Pins>>,
    pub inbox: PinInbox,
    pub weights: ExpertWeights,
    /// The tensors of each slot buffer.
    pub slot_tensors: Vec<Vec<Tensor>>,
    /// Hears of each upload that has ended, and whether it is whole.
    pub uploaded: Sender<(Upload, bool)>,
    pub heat_file: Option<HeatFile>,
    pub published: Option<PinStats>,
}

impl PinThread {
    pub(crate) fn run(mut self) {
        let (mut uploads, mut unsaved, mut unapplied) = (VecDeque::new(), None, None);
        let [mut pin_at, mut publish_at, mut saved_at] = [Instant::now(); 3];
        loop {
            let wait = match uploads.is_empty() {
                true => pin_at.saturating_duration_since(Instant::now()),
                false => Duration::ZERO,
            };
            match self.inbox.messages.recv_timeout(wait) {
                Ok(Message::Update(live)) => self.update(live),
                Ok(Message::Heat(heat, on_device)) => {
                    unsaved = Some(heat.clone());
                    unapplied = Some((heat, on_device));
                }
                Ok(Message::Upload(upload)) => uploads.push_back(upload),
                Ok(Message::Stop) => return self.save(unsaved),
                Err(_) => {
                    if let Some(upload) = uploads.pop_front() {
                        self.upload(upload);
                    }
                }
            }
            if let Some((heat, on_device)) = unapplied.take_if(|_| !self.is_busy()) {
                set_pin_order(&mut self.pins(), &self.weights, &heat, &on_device);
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

    fn pins(&self) -> MutexGuard<'_, Pins> {
        self.pins.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_busy(&self) -> bool {
        self.inbox.control.busy.load(Ordering::Relaxed)
    }

    /// Sends the figures if they have changed.
    pub(crate) fn publish(&mut self) {
        let stats = self.pins().stats();
        if self.published.replace(stats.clone()) != self.published {
            (self.inbox.publish)(WorkerEvent::Pins(stats));
        }
    }

    fn update(&mut self, live: LiveSettings) {
        let outcome = self.pins().set_lease(live.lease, live.register);
        let stats = self.pins().stats();
        (self.inbox.publish)(match outcome {
            Ok(()) => WorkerEvent::Updated(self.published.insert(stats).clone()),
            Err(error) => WorkerEvent::Failed(error.to_string()),
        });
    }

    /// Pins for one burst, and gives the time until the next.
    fn pin(&self) -> Duration {
        let end = Instant::now() + PIN_BURST;
        let next = |pins: &mut Pins| pins.pin_next() || pins.collapse_next();
        while !self.is_busy() && next(&mut self.pins()) {
            if Instant::now() >= end {
                return Duration::ZERO;
            }
        }
        POLL
    }

    fn upload(&self, upload: Upload) {
        let (expert, to) = (
            (upload.expert, upload.slot),
            &self.slot_tensors[upload.pool],
        );
        let experts = std::iter::once(expert);
        let outcome = slot_buffer::start_upload(&self.weights, experts, to, &mut self.pins(), None)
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
