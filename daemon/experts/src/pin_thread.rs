//! The one owner of the pins: a thread that locks memory, uploads experts and saves heat. It takes
//! messages and publishes its figures, so no decode step waits for a disk or an upload.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use berth_ggml::{Backend, Tensor};
use berth_pin::Pins;
use berth_protocol::{LiveSettings, PinStats, WorkerEvent};

use crate::cache::Upload;
use crate::heat::Heat;
use crate::heat_file::HeatFile;
use crate::weights::ExpertWeights;
use crate::{Error, Result, slot_buffer};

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
    /// With, for each expert, whether a device holds it.
    Heat(Heat, Vec<bool>),
    /// Into the cache. It waits behind every other message.
    Upload(Upload),
    /// A prefill's upload, and who waits for it.
    Stream(StreamUpload, Sender<Result<()>>),
    Stop,
}

pub(crate) struct StreamUpload {
    /// Each with its slot.
    pub experts: Vec<(usize, usize)>,
    pub slot_tensors: Vec<Tensor>,
    pub backend: Arc<Backend>,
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

    /// While there are steps to run, pinning goes on only slowly.
    pub(crate) fn set_busy(&self, busy: bool) {
        self.busy.store(busy, Ordering::Relaxed);
    }

    /// Waits until every expert is wholly in its slot.
    pub(crate) fn stream(&self, upload: StreamUpload) -> Result<()> {
        let (done, outcome) = mpsc::channel();
        self.send(Message::Stream(upload, done));
        outcome.recv().map_err(|_| Error::NotStarted)?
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
    pub pins: Pins,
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
        let (mut uploads, mut unsaved) = (VecDeque::new(), None);
        let [mut pin_at, mut publish_at, mut saved_at] = [Instant::now(); 3];
        loop {
            let wait = match uploads.is_empty() {
                true => pin_at.saturating_duration_since(Instant::now()),
                false => Duration::ZERO,
            };
            match self.inbox.messages.recv_timeout(wait) {
                Ok(Message::Update(live)) => self.update(live),
                Ok(Message::Heat(heat, on_device)) => {
                    set_pin_order(&mut self.pins, &self.weights, &heat, &on_device);
                    unsaved = Some(heat);
                }
                Ok(Message::Upload(upload)) => uploads.push_back(upload),
                Ok(Message::Stream(upload, done)) => drop(done.send(self.stream(&upload))),
                Ok(Message::Stop) => return self.save(unsaved),
                Err(_) => {
                    if let Some(upload) = uploads.pop_front() {
                        self.upload(upload);
                    }
                }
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
        let stats = self.pins.stats();
        if self.published.replace(stats.clone()) != self.published {
            (self.inbox.publish)(WorkerEvent::Pins(stats));
        }
    }

    fn update(&mut self, live: LiveSettings) {
        (self.inbox.publish)(match self.pins.set_lease(live.lease, live.register) {
            Ok(()) => WorkerEvent::Updated(self.published.insert(self.pins.stats()).clone()),
            Err(error) => WorkerEvent::Failed(error.to_string()),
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

    fn stream(&mut self, upload: &StreamUpload) -> Result<()> {
        let (to, backend) = (&upload.slot_tensors, Some(&*upload.backend));
        slot_buffer::upload(&self.weights, &upload.experts, to, &mut self.pins, backend)
    }

    fn upload(&mut self, upload: Upload) {
        let (experts, to) = (
            [(upload.expert, upload.slot)],
            &self.slot_tensors[upload.pool],
        );
        let outcome = slot_buffer::upload(&self.weights, &experts, to, &mut self.pins, None)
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
