//! Runs a graph's pieces. For each expert subgraph it partitions the assignments by where each
//! expert lies, starts every device on its own, computes the host's meanwhile, and merges the rows.

use std::time::Instant;

use berth_ggml::{Device, Tensor};
use bytemuck::{Pod, cast_slice_mut};

use crate::Result;
use crate::allocation::Residency;
use crate::costs::{Misses, Streaming, Times};
use crate::device_queue::DeviceQueue;
use crate::devices::Devices;
use crate::host_share::Host;
use crate::partition::{Partition, Uses, read_ids};
use crate::pieces::{ExpertPiece, Piece};
use crate::run::SubgraphRun;
use crate::traffic::Traffic;
use crate::weights::ExpertWeights;

/// Everywhere, `dense` is the index of the dense device's station, and `None` the host.
pub(crate) struct Dispatcher {
    pub weights: ExpertWeights,
    pub host: Host,
    /// For the light operations between the host back end's own.
    pub one_thread: DeviceQueue,
    pub devices: Devices,
    /// Drives the devices while this thread leads the host's team.
    pub helper: rayon_core::ThreadPool,
    pub residency: Residency,
    pub uses: Uses,
    pub streaming: Streaming,
    /// The step that runs is a prefill.
    pub reads_prompt: bool,
    /// For each layer.
    pub traffic: Vec<Traffic>,
    pub copies: Copies,
}

/// Of a subgraph's tensors, reused from one to the next.
#[derive(Default)]
pub(crate) struct Copies {
    ids: Vec<i32>,
    input: Vec<f32>,
}

fn room_for<T: Pod>(tensor: Tensor, copy: &mut Vec<T>) -> &mut [u8] {
    copy.resize(tensor.bytes() / size_of::<T>(), T::zeroed());
    cast_slice_mut(copy)
}

impl Dispatcher {
    /// The pieces' tensors lie on `device`.
    pub(crate) fn run(&mut self, pieces: &[Piece], device: Option<Device>) -> Result<()> {
        let dense = self
            .devices
            .queues()
            .position(|it| Some(it.device) == device);
        let outcome = (pieces.iter()).try_for_each(|piece| self.run_piece(piece, dense));
        outcome.inspect_err(|_| self.abandon())
    }

    pub(crate) fn abandon(&mut self) {
        (self.devices.queues().chain([&mut self.host.queue])).for_each(DeviceQueue::abandon);
    }

    fn dense_queue(&mut self, dense: Option<usize>) -> &mut DeviceQueue {
        dense.map_or(&mut self.one_thread, |it| {
            &mut self.devices.stations[it].queue
        })
    }

    fn run_piece(&mut self, piece: &Piece, dense: Option<usize>) -> Result<()> {
        berth_ggml::note_progress();
        match piece {
            Piece::Experts(piece) if piece.subgraph.output.is_computed() => {
                let mut copies = std::mem::take(&mut self.copies);
                let outcome = self.run_experts(piece, dense, &mut copies);
                self.copies = copies;
                let traffic = count(&mut self.traffic, piece);
                (self.devices.queues()).for_each(|it| *traffic += std::mem::take(&mut it.traffic));
                outcome
            }
            Piece::Experts(piece) => (piece.meanwhile.into_iter())
                .try_for_each(|view| self.dense_queue(dense).compute(&mut { view.0 })),
            Piece::Dense(operation) => {
                let kernels = self.host.kernels.as_mut();
                // SAFETY: the engine is running the graph that the piece was cut from.
                unsafe { operation.run(kernels.expect("only berth's kernels claim these")) };
                Ok(())
            }
            Piece::Forwarded(view) => self.dense_queue(dense).compute(&mut { view.0 }),
        }
    }

    /// Copies the ids, and in a decode step on a device the input too. That takes one wait, before
    /// which the device is given all that it can do alone. Gives the buffer that it has started on.
    fn fetch(
        &mut self,
        run: &SubgraphRun,
        piece: &ExpertPiece,
        dense: Option<usize>,
        copies: &mut Copies,
    ) -> Result<Option<usize>> {
        let (ids, input) = (run.subgraph.ids, run.subgraph.input);
        let Some(index) = dense else {
            ids.read(room_for(ids, &mut copies.ids));
            return Ok(None);
        };
        let buffer = self.devices.looks_up(run, index, &self.residency);
        let mut wanted = vec![(ids, room_for(ids, &mut copies.ids))];
        wanted.extend((!run.is_prefill).then(|| (input, room_for(input, &mut copies.input))));
        let request = self.dense_queue(dense).request(wanted);
        if let Some(buffer) = buffer {
            self.devices.start_looked_up(run, buffer)?;
        }
        if let Some(view) = piece.meanwhile {
            self.dense_queue(dense).compute(&mut { view.0 })?;
        }
        self.dense_queue(dense).receive(request);
        Ok(buffer)
    }

    fn run_experts(
        &mut self,
        piece: &ExpertPiece,
        dense: Option<usize>,
        copies: &mut Copies,
    ) -> Result<()> {
        let (subgraph, first) = (&piece.subgraph, piece.subgraph.layer * self.weights.experts);
        let run = &SubgraphRun::new(subgraph, self.reads_prompt);
        let started = self.fetch(run, piece, dense, copies)?;
        let ids = read_ids(run, &self.weights, &copies.ids, subgraph.ids_stride())?;
        let mut partition = Partition::new(&self.residency, first, &ids);
        (self.uses).record(run, ids, |id| {
            self.residency.cache.find(first + id).is_some()
        });
        partition.resident.retain(|it| Some(it.0) != started);
        let division = self.divide(run, dense, &mut partition);

        let mut times = Times::default();
        if let Some(nodes) = piece.nodes
            && (dense.is_none() && partition.host.len() == run.routing.entries())
        {
            let start = Instant::now();
            // SAFETY: without a dense device both lie on the host, and ggml's scheduler leaves them
            // to us.
            if !unsafe { self.host.compute_in_place(run, &partition.host) } {
                self.host.queue.compute(&mut { nodes.0 })?;
            }
            times.host = start.elapsed();
        } else {
            let streamer = division.as_ref().map(|it| it.station);
            times = self.compute(run, dense, partition, streamer, &mut copies.input)?;
            self.merge(run, dense)?;
        }
        if let Some(Division {
            station,
            misses,
            share,
        }) = division
        {
            let stream = self.devices.stations[station].stream.as_mut();
            stream
                .expect("it streams")
                .costs
                .record(&misses, share, times);
        }
        Ok(())
    }

    /// Moves the busiest of a prefill's misses from the host to a stream.
    fn divide(
        &self,
        run: &SubgraphRun,
        dense: Option<usize>,
        partition: &mut Partition,
    ) -> Option<Division> {
        // A choice that rests on timing would keep a frozen model from repeating its output.
        (run.is_prefill && !self.uses.is_frozen && !partition.host.is_empty()).then_some(())?;
        let layout = self.weights.layers[run.subgraph.layer].layout;
        let (station, group) = self.devices.streamer(dense, layout)?;
        let missed = partition.missed(self.weights.experts);
        let misses = Misses {
            tokens: missed.iter().map(|it| it.0).collect(),
            expert_bytes: self.weights.layouts[layout].expert_bytes(),
            input_bytes: run.subgraph.input.bytes(),
            row_bytes: run.output_width() * size_of::<f32>(),
        };
        let costs = &self.devices.stations[station].stream.as_ref()?.costs;
        let share = match self.streaming {
            Streaming::Measured => costs.host_share(&misses, 2 * group),
            Streaming::Always => 0,
        };
        partition.stream(&missed[share..], self.weights.experts);
        Some(Division {
            station,
            misses,
            share,
        })
    }

    /// Runs all shares at the same time. Rows that are not made on the dense device end up in the
    /// results of their queues.
    fn compute(
        &mut self,
        run: &SubgraphRun,
        dense: Option<usize>,
        partition: Partition,
        streamer: Option<usize>,
        input: &mut Vec<f32>,
    ) -> Result<Times> {
        let Partition {
            resident,
            streamed,
            mut host,
        } = partition;
        let streamed = streamer
            .filter(|_| !streamed.is_empty())
            .zip(Some(streamed));
        let (weights, devices) = (&self.weights, &mut self.devices);
        let mut stations = resident.iter().map(|it| devices.buffers[it.0].0);
        let via_host = stations.any(|it| Some(it) != dense)
            || streamed.as_ref().is_some_and(|it| Some(it.0) != dense);
        let read = |to: &mut Vec<f32>| {
            let (start, tensor) = (Instant::now(), run.subgraph.input);
            // A decode step on a device has fetched it with the ids.
            if run.is_prefill || dense.is_none() {
                tensor.read(room_for(tensor, to));
            }
            start.elapsed()
        };
        // The dense device need not wait until the host has its copy.
        let (mut late, mut times) = (Vec::new(), Times::default());
        match via_host || !run.is_prefill {
            true => times.fetch = read(input),
            false => late = std::mem::take(input),
        }
        let run = &SubgraphRun { input, ..*run };

        let mut on_host = || {
            if host.is_empty() {
                return Ok(());
            }
            let mut run = *run;
            if run.input.is_empty() {
                times.fetch = read(&mut late);
                run.input = &late;
            }
            let start = Instant::now();
            let outcome = self.host.compute(&run, weights, &mut host);
            times.host = start.elapsed();
            outcome
        };
        let (mut started, start) = (Ok(()), Instant::now());
        let on_devices = || {
            started = devices.start(run, dense, weights, resident, streamed);
            times.stream = start.elapsed();
        };
        // Starting a decode step's batches takes less time than waking a thread.
        let computed = match run.is_prefill {
            true => self.helper.in_place_scope(|scope| {
                scope.spawn(|_| on_devices());
                on_host()
            }),
            false => {
                on_devices();
                on_host()
            }
        };
        started.and(computed)?;
        self.devices.queues().for_each(|queue| queue.collect(run));
        if input.is_empty() {
            *input = late;
        }
        Ok(times)
    }

    /// Writes the queues' results into the output.
    fn merge(&mut self, run: &SubgraphRun, dense: Option<usize>) -> Result<()> {
        for from in (0..self.devices.stations.len()).map(Some).chain([None]) {
            let mut results = std::mem::take(&mut self.queue_of(from).results);
            match dense {
                Some(_) => self.dense_queue(dense).write_results(run, &results)?,
                None => {
                    // SAFETY: without a dense device it lies on the host, and is ours to write.
                    let output = unsafe { run.subgraph.output.host_bytes_mut() };
                    results.copy_to(cast_slice_mut(output), run.output_width());
                }
            }
            results.rows.clear();
            self.queue_of(from).results = results;
        }
        Ok(())
    }

    fn queue_of(&mut self, station: Option<usize>) -> &mut DeviceQueue {
        station.map_or(&mut self.host.queue, |it| {
            &mut self.devices.stations[it].queue
        })
    }
}

/// How a prefill's misses were divided.
struct Division {
    station: usize,
    misses: Misses,
    /// The experts that the host kept.
    share: usize,
}

fn count<'t>(layers: &'t mut [Traffic], piece: &ExpertPiece) -> &'t mut Traffic {
    let traffic = &mut layers[piece.subgraph.layer];
    traffic.subgraphs += 1;
    traffic.overlapped += u64::from(piece.meanwhile.is_some());
    traffic.scratch_per_use = piece.subgraph.program.scratch_per_assignment() as u64;
    traffic
}
