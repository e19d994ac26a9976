//! Decoding on a CUDA card that holds the whole cache, with no wait on a hit.
//!
//! One thread queues the whole step ahead. Before each layer's experts, a kernel of `cuda/relay.cu`
//! looks up their slots and posts a letter in pinned memory: the ids, and on a miss the input. The
//! host computes the misses, and answers. The card waits for an answer only where it missed.
//!
//! The thread that answers makes no call that could wait for the card, so neither can wait for the
//! other for good, whatever holds up the thread that queues.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use berth_ggml::{Backend, Device, sys};

use crate::allocation::Residency;
use crate::device_graph::SlotSource;
use crate::device_queue::DeviceQueue;
use crate::expert_batch::Assignment;
use crate::pieces::Piece;
use crate::run::SubgraphRun;
use crate::slot_buffer::SlotBuffer;
use crate::{Error, Result};

/// The engine's own limit.
const MOST_EXPERTS: usize = 1024;
const MISS: u16 = u16::MAX;
/// After this long the card is asked whether it has failed.
const PATIENCE: Duration = Duration::from_secs(1);

type SlotMap = [u16; MOST_EXPERTS];

/// The layer's ids follow it.
#[repr(C)]
struct Letter {
    posted: AtomicU32,
    answered: AtomicU32,
}

/// The addresses and sizes that the kernels take.
#[repr(C)]
struct Layer {
    ids: usize,
    input: usize,
    output: usize,
    slots: usize,
    missed: usize,
    letter: usize,
    host_input: usize,
    host_output: usize,
    /// The ids' stride, `used`, the tokens, the experts, the input's values and the output's width.
    sizes: [i32; 6],
}

/// The plug-in's functions.
#[derive(Clone, Copy)]
pub(crate) struct Relay {
    post: unsafe extern "C" fn(sys::ggml_backend_t, &Layer, &SlotMap),
    merge: unsafe extern "C" fn(sys::ggml_backend_t, &Layer),
    check: unsafe extern "C" fn(sys::ggml_backend_t),
}

/// A subgraph on its way through the relay. The addresses lie in the mailbox.
pub(crate) struct Leg<'r> {
    pub run: SubgraphRun<'r>,
    /// The one slot buffer in which the card looks.
    pool: usize,
    first_expert: usize,
    letter: usize,
    /// All legs share these two, since the card does not go on while the host uses them.
    input: usize,
    output: usize,
}

impl Relay {
    pub(crate) fn of(device: Device) -> Option<Self> {
        device.cuda_ordinal()?;
        // SAFETY: each is given a function of relay.cu, and the type that it has there.
        unsafe fn function<F: Copy>(device: Device, name: &CStr) -> Option<F> {
            // SAFETY: as above.
            Some(unsafe { std::mem::transmute_copy(&device.plugin_symbol(name)?) })
        }
        // SAFETY: as above.
        let relay = || unsafe {
            function::<extern "C" fn() -> bool>(device, c"berth_relay_works")?().then_some(Self {
                post: function(device, c"berth_relay_post")?,
                merge: function(device, c"berth_relay_merge")?,
                check: function(device, c"berth_relay_check")?,
            })
        };
        relay().or_else(|| {
            tracing::warn!(
                "decoding will wait for the card in every layer. To avoid that, build the CUDA \
                 plug-in again with this release, on CUDA 12 or later"
            );
            None
        })
    }

    /// A leg for each subgraph among the pieces, if the relay can take them all.
    pub(crate) fn legs<'r>(
        pieces: &'r [Piece],
        reads_prompt: bool,
        queue: &mut DeviceQueue,
        residency: &Residency,
        buffers: &[(usize, SlotBuffer)],
    ) -> Option<Vec<Leg<'r>>> {
        let runs = pieces.iter().filter_map(|piece| match piece {
            Piece::Experts(it) if it.subgraph.output.is_computed() => {
                Some(SubgraphRun::new(&it.subgraph, reads_prompt))
            }
            _ => None,
        });
        let pools = runs.map(|run| {
            let pool = residency.cache.pool_of(run.subgraph.layer)?;
            let has_slots = (run.routing.used..MISS.into()).contains(&buffers[pool].1.slots);
            (has_slots && queue.takes_whole(&run)).then_some((run, pool))
        });
        let pools = pools.collect::<Option<Vec<_>>>()?;
        let mut take = |bytes| Some(queue.mailbox.pinned(bytes)?.cast::<u8>() as usize);
        let subgraphs = || pools.iter().map(|(run, _)| run.subgraph);
        let input = take(subgraphs().map(|it| it.input.bytes()).max()?)?;
        let output = take(subgraphs().map(|it| it.output.bytes()).max()?)?;
        let leg = |(run, pool): (SubgraphRun<'r>, usize)| {
            let letter = take(size_of::<Letter>() + run.routing.entries() * size_of::<i32>())?;
            // SAFETY: the memory is ours until the step has ended, and aligned to a cache line.
            unsafe { (letter as *mut Letter).write_bytes(0, 1) };
            Some(Leg {
                first_expert: run.subgraph.layer * residency.cache.experts(),
                run,
                pool,
                letter,
                input,
                output,
            })
        };
        pools.into_iter().map(leg).collect()
    }

    /// Queues every piece.
    pub(crate) fn launch(
        self,
        pieces: &[Piece],
        legs: &[Leg],
        queue: &mut DeviceQueue,
        residency: &Residency,
        buffers: &[(usize, SlotBuffer)],
    ) -> Result<()> {
        let mut legs = legs.iter();
        for piece in pieces {
            let piece = match piece {
                Piece::Experts(piece) => piece,
                Piece::Forwarded(view) => {
                    queue.compute(&mut { view.0 })?;
                    continue;
                }
                Piece::Dense(_) => unreachable!("only the host has these"),
            };
            let mut posted = None;
            if piece.subgraph.output.is_computed() {
                let leg = legs.next().expect("each has one");
                let graph =
                    queue.whole(&leg.run, &buffers[leg.pool].1.tensors, SlotSource::Posted)?;
                let [slots, missed] = [0, 1].map(|input| graph.inputs[input].address());
                let layer = posted.insert(leg.layer(slots, missed, residency));
                // SAFETY: the back end is the plug-in's, and each address has the size that it reads.
                unsafe { (self.post)(*queue.backend.lock(), layer, &leg.slot_map(residency)) };
                queue.enqueue(&leg.run, graph, &[])?;
            }
            if let Some(view) = piece.meanwhile {
                queue.compute(&mut { view.0 })?;
            }
            if let Some(layer) = posted {
                // SAFETY: as above.
                unsafe { (self.merge)(*queue.backend.lock(), &layer) };
            }
        }
        Ok(())
    }

    /// Waits for a leg's letter, and gives its ids. `launched` says whether the queueing went well,
    /// once it has ended.
    pub(crate) fn wait<'l>(
        self,
        leg: &'l Leg,
        backend: &Backend,
        launched: &OnceLock<bool>,
    ) -> Result<&'l [i32]> {
        let (start, mut spins) = (Instant::now(), 0u32);
        while leg.letter().posted.load(Ordering::Acquire) == 0 {
            std::hint::spin_loop();
            spins = spins.wrapping_add(1);
            match launched.get().filter(|_| spins.is_multiple_of(256)) {
                Some(false) => return Err(Error::NotStarted),
                Some(true) if start.elapsed() > PATIENCE => {
                    // SAFETY: the back end is the plug-in's.
                    unsafe { (self.check)(*backend.lock()) }
                }
                // The thread that queues may need this core.
                None if spins.is_multiple_of(256) => std::thread::yield_now(),
                _ => {}
            }
        }
        let ids = (leg.letter + size_of::<Letter>()) as *const i32;
        // SAFETY: the card has written them, and does not again in this step.
        Ok(unsafe { std::slice::from_raw_parts(ids, leg.run.routing.entries()) })
    }
}

impl Leg<'_> {
    fn letter(&self) -> &Letter {
        // SAFETY: `Relay::legs` made it, and both sides write it only as whole words.
        unsafe { &*(self.letter as *const Letter) }
    }

    fn slot(&self, residency: &Residency, id: usize) -> Option<usize> {
        let (pool, slot) = residency.cache.find(self.first_expert + id)?;
        (pool == self.pool).then_some(slot)
    }

    fn slot_map(&self, residency: &Residency) -> SlotMap {
        let mut map = [MISS; _];
        for (id, to) in map[..residency.cache.experts()].iter_mut().enumerate() {
            *to = self.slot(residency, id).map_or(MISS, |slot| slot as u16);
        }
        map
    }

    fn layer(&self, slots: usize, missed: usize, residency: &Residency) -> Layer {
        let (subgraph, routing) = (self.run.subgraph, self.run.routing);
        let sizes = [
            subgraph.ids_stride(),
            routing.used,
            routing.tokens,
            residency.cache.experts(),
            subgraph.input.bytes() / size_of::<f32>(),
            self.run.output_width(),
        ];
        Layer {
            ids: subgraph.ids.address(),
            input: subgraph.input.address(),
            output: subgraph.output.address(),
            slots,
            missed,
            letter: self.letter,
            host_input: self.input,
            host_output: self.output,
            sizes: sizes.map(|size| size as i32),
        }
    }

    /// If the card missed any of these ids, has `compute` fill their rows of the output, and answers.
    pub(crate) fn serve(
        &self,
        ids: &[usize],
        residency: &Residency,
        compute: impl FnOnce(&SubgraphRun, &mut [Assignment], &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let missed = (0..)
            .zip(ids)
            .filter(|(_, id)| self.slot(residency, **id).is_none());
        let mut missed = Vec::from_iter(missed.map(|(row, &slot)| Assignment { row, slot }));
        if !missed.is_empty() {
            let values = |tensor: berth_ggml::Tensor| tensor.bytes() / size_of::<f32>();
            let subgraph = self.run.subgraph;
            // SAFETY: the card missed the same ids, so it has written the input and now waits.
            let (input, output) = unsafe {
                (
                    std::slice::from_raw_parts(self.input as *const f32, values(subgraph.input)),
                    std::slice::from_raw_parts_mut(
                        self.output as *mut f32,
                        values(subgraph.output),
                    ),
                )
            };
            compute(&SubgraphRun { input, ..self.run }, &mut missed, output)?;
            self.answer();
        }
        Ok(())
    }

    pub(crate) fn answer(&self) {
        self.letter().answered.store(1, Ordering::Release);
    }
}
