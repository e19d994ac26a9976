//! Runs one region: sorts its pairs by where each expert lies, starts every device on its share,
//! computes the host's share meanwhile, and merges the rows.

use std::sync::Arc;
use std::time::Instant;

use berth_api::CacheCounts;
use berth_ggml::{Backend, Device, sys};
use berth_kernels::Kernels;
use berth_scheduler::StepKind;
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::bank::Bank;
use crate::cache::Cache;
use crate::heat::Heat;
use crate::pin_thread::PinControl;
use crate::program::Program;
use crate::region::Region;
use crate::share::{self, Grid, Job, Pair};
use crate::station::{Station, Traffic, Work};
use crate::stream::Stream;
use crate::weights::Weights;
use crate::{Error, Result};
use berth_ggml::Tensor;

/// Up to this many tokens of a prompt are quickest on a GPU's decode kernels. A prefill's last layer
/// often has no more, as only tokens with an output reach it.
const FEW_TOKENS: usize = 8;

pub(crate) struct Dispatcher {
    pub weights: Weights,
    // Stations come before banks, so that their work has ended when those are freed.
    pub host: Station,
    /// Keeps the CPU's queue for the light operations between the host back end's own.
    pub _one_thread: Arc<Backend>,
    pub stations: Vec<Station>,
    /// Each with its station. The hot ones come first, in the order of the cache's pools.
    pub banks: Vec<(usize, Bank)>,
    pub stream: Option<Stream>,
    /// `None` where the host uses ggml's throughout.
    pub kernels: Option<Kernels>,
    pub cache: Cache,
    /// The bank and slot of each expert that a cold device holds.
    pub cold: Vec<Option<(usize, usize)>>,
    pub heat: Heat,
    pub pins: PinControl,
    /// Of the step that runs.
    pub step_kind: StepKind,
    pub counts: CacheCounts,
    /// For each layer.
    pub traffic: Vec<Traffic>,
    /// Each region's layer and ids, if they are being recorded.
    pub trace: Option<Vec<(usize, Vec<usize>)>>,
    pub buffers: Buffers,
}

/// Reused from region to region.
#[derive(Default)]
pub(crate) struct Buffers {
    ids: Vec<i32>,
    input: Vec<f32>,
    results: Vec<f32>,
    programs: Vec<Program>,
}

/// A region's pairs, by where they are computed. On the host and in the stream, a pair's slot is
/// its expert's number in the layer.
#[derive(Default)]
struct Shares {
    banks: Vec<(usize, Vec<Pair>)>,
    streamed: Vec<Pair>,
    host: Vec<Pair>,
}

impl Dispatcher {
    /// `graph` holds the region's own nodes, and `home` is the device that its tensors lie on.
    pub(crate) fn run(
        &mut self,
        region: &Region,
        graph: &mut sys::ggml_cgraph,
        home: Option<Device>,
    ) -> Result<()> {
        let grid = Grid {
            used: region.ids.size(0),
            tokens: region.ids.size(1),
        };
        if !region.output.is_wanted() {
            return Ok(());
        }
        let home = self
            .stations
            .iter()
            .position(|station| Some(station.device) == home);
        let mut buffers = std::mem::take(&mut self.buffers);
        let outcome = self.divide_and_run(region, graph, grid, home, &mut buffers);
        self.buffers = buffers;
        if outcome.is_err() {
            self.stations
                .iter_mut()
                .chain([&mut self.host])
                .for_each(Station::abandon);
        }
        self.traffic[region.layer].regions += 1;
        self.traffic[region.layer].scratch_per_use = region.program.pair_bytes() as u64;
        for station in &mut self.stations {
            self.traffic[region.layer] += std::mem::take(&mut station.traffic);
        }
        outcome
    }

    fn divide_and_run(
        &mut self,
        region: &Region,
        graph: &mut sys::ggml_cgraph,
        grid: Grid,
        home: Option<usize>,
        buffers: &mut Buffers,
    ) -> Result<()> {
        self.fetch(region.ids, home, &mut buffers.ids);
        let ids = self.decode_ids(region, grid, &buffers.ids)?;
        let mut shares = self.divide(region.layer, &ids, grid);
        if !self.pins.is_frozen() {
            self.heat.record(region.layer, &ids, grid.used);
        }
        if let Some(trace) = &mut self.trace {
            trace.push((region.layer, ids));
        }
        if home.is_none() && shares.host.len() == grid.cells() {
            let start = Instant::now();
            match self.kernels.as_mut().zip(region.recipe.as_ref()) {
                // SAFETY: without a home both lie on the host, and the scheduler leaves them to us. They
                // may overlap, so the input is let go before the output is taken.
                Some((kernels, recipe)) => unsafe {
                    kernels.take_input(&recipe.layer(), cast_slice(region.input.host_bytes()));
                    let (rows, output) = (
                        shares.host.iter().map(|pair| (pair.row, pair.slot)),
                        region.output.host_bytes_mut(),
                    );
                    kernels.run(
                        &recipe.layer(),
                        rows,
                        region.rows_per_input(),
                        cast_slice_mut(output),
                    );
                },
                None => self.host.compute(graph)?,
            }
            self.record_host_time(region, grid, grid.cells(), start);
            return Ok(());
        }

        let stream_station = self.stream.as_ref().map(|stream| stream.station);
        let (mut local, mut remote): (Vec<_>, Vec<_>) = std::mem::take(&mut shares.banks)
            .into_iter()
            .partition(|(bank, _)| Some(self.banks[*bank].0) == home);
        let streamed_away = if stream_station == home {
            &[][..]
        } else {
            &shares.streamed
        };
        let carried = remote
            .iter()
            .flat_map(|(_, pairs)| pairs)
            .chain(streamed_away)
            .chain(&shares.host);
        let mut carried: Vec<usize> = carried.map(|pair| pair.row).collect();
        carried.sort_unstable();
        if !carried.is_empty() {
            self.fetch(region.input, home, &mut buffers.input);
            buffers
                .results
                .resize(region.output.bytes() / size_of::<f32>(), 0.0);
        }
        let program = buffers
            .programs
            .iter()
            .position(|known| *known == region.program)
            .unwrap_or_else(|| {
                buffers.programs.push(region.program.clone());
                buffers.programs.len() - 1
            });
        let mut work = Work {
            region,
            program,
            grid,
            is_prefill: self.is_prefill(grid),
            input: cast_slice(&buffers.input),
            results: cast_slice_mut(&mut buffers.results),
        };

        // A job in place writes every row, so only one may, and it must come first.
        for (index, (bank, pairs)) in local.iter_mut().enumerate() {
            let (station, bank) = &self.banks[*bank];
            start_at_home(&mut self.stations[*station], &work, bank, pairs, index == 0)?;
        }
        for (bank, pairs) in &mut remote {
            let (station, bank) = &self.banks[*bank];
            start_carried(
                &mut self.stations[*station],
                &mut work,
                &bank.tensors,
                Some(bank.slots),
                pairs,
            )?;
        }
        self.stream(&mut work, &shares.streamed, home)?;
        if !shares.host.is_empty() {
            let start = Instant::now();
            self.compute_on_host(&mut work, &mut shares.host)?;
            self.record_host_time(region, grid, shares.host.len(), start);
        }
        self.stations
            .iter_mut()
            .for_each(|station| station.collect(&mut work));

        match home {
            Some(home) => self.stations[home].deliver(&work, &carried)?,
            None => region.output.write(0, work.results),
        }
        Ok(())
    }

    /// `pairs` are in the order of their rows.
    fn compute_on_host(&mut self, work: &mut Work, pairs: &mut [Pair]) -> Result<()> {
        if let Some((kernels, recipe)) = self.kernels.as_mut().zip(work.region.recipe.as_ref()) {
            let rows = pairs.iter().map(|pair| (pair.row, pair.slot));
            kernels.take_input(&recipe.layer(), cast_slice(work.input));
            kernels.run(
                &recipe.layer(),
                rows,
                work.region.rows_per_input(),
                cast_slice_mut(work.results),
            );
            return Ok(());
        }
        // Stand-ins would cost the host as much as real experts, and one token needs none.
        let slots = Some(self.weights.experts).filter(|_| work.grid.tokens == 1);
        let tensors = &self.weights.layers[work.region.layer].tensors;
        start_carried(&mut self.host, work, tensors, slots, pairs)?;
        self.host.collect(work);
        Ok(())
    }

    fn fetch<T: Pod>(&mut self, tensor: Tensor, home: Option<usize>, to: &mut Vec<T>) {
        to.resize(tensor.bytes() / size_of::<T>(), T::zeroed());
        match home {
            Some(home) => self.stations[home].fetch(tensor, cast_slice_mut(to)),
            None => tensor.read(cast_slice_mut(to)),
        }
    }

    /// The ids, token after token. The engine's are a view with gaps between the tokens.
    fn decode_ids(&self, region: &Region, grid: Grid, ids: &[i32]) -> Result<Vec<usize>> {
        let (layer, experts) = (
            self.weights.layers[region.layer].number,
            self.weights.experts,
        );
        let decode = |cell: usize| {
            let at =
                cell / grid.used * region.ids.stride(1) + cell % grid.used * region.ids.stride(0);
            let id = ids[at / size_of::<i32>()];
            usize::try_from(id)
                .ok()
                .filter(|&id| id < experts)
                .ok_or(Error::BadExpert { layer, id, experts })
        };
        (0..grid.cells()).map(decode).collect()
    }

    fn divide(&mut self, layer: usize, ids: &[usize], grid: Grid) -> Shares {
        let mut shares = Shares::default();
        for (row, &id) in ids.iter().enumerate() {
            let expert = layer * self.weights.experts + id;
            let hot = self.cache.find(expert);
            self.counts.uses += 1;
            self.counts.hits += u64::from(hot.is_some());
            match hot.or(self.cold[expert]) {
                Some((bank, slot)) => {
                    match shares.banks.iter_mut().find(|(known, _)| *known == bank) {
                        Some((_, pairs)) => pairs.push(Pair { row, slot }),
                        None => shares.banks.push((bank, vec![Pair { row, slot }])),
                    }
                }
                None => shares.host.push(Pair { row, slot: id }),
            }
        }
        // A choice that rests on timing would keep a frozen model from repeating its output.
        if let Some(stream) = self
            .stream
            .as_ref()
            .filter(|_| self.is_prefill(grid) && !self.pins.is_frozen())
            && let Some([bank, _]) = stream.banks(self.weights.layers[layer].class)
        {
            let mut missed = std::mem::take(&mut shares.host);
            missed.sort_by_key(|pair| pair.slot);
            for (earlier, pairs) in missed.chunk_by(|a, b| a.slot == b.slot).enumerate() {
                let streamed = stream.costs.favour_stream(pairs.len(), earlier, bank.slots);
                if streamed {
                    &mut shares.streamed
                } else {
                    &mut shares.host
                }
                .extend(pairs);
            }
            shares.host.sort_unstable_by_key(|pair| pair.row);
        }
        shares
    }

    /// Only a prefill streams experts, and only other steps keep their graphs for the next.
    fn is_prefill(&self, grid: Grid) -> bool {
        self.step_kind == StepKind::Prefill && grid.tokens > FEW_TOKENS
    }

    fn expert_bytes(&self, region: &Region) -> usize {
        self.weights.classes[self.weights.layers[region.layer].class].expert_bytes()
    }

    fn record_host_time(&mut self, region: &Region, grid: Grid, pairs: usize, start: Instant) {
        let (bytes, is_prefill) = (self.expert_bytes(region), self.is_prefill(grid));
        if let Some(stream) = self.stream.as_mut().filter(|_| is_prefill) {
            stream.costs.record_host(start.elapsed(), pairs, bytes);
        }
    }

    /// `pairs` are sorted by expert.
    fn stream(&mut self, work: &mut Work, pairs: &[Pair], home: Option<usize>) -> Result<()> {
        let (layer, bytes) = (work.region.layer, self.expert_bytes(work.region));
        let Some(stream) = self.stream.as_mut().filter(|_| !pairs.is_empty()) else {
            return Ok(());
        };
        let (station, class) = (
            &mut self.stations[stream.station],
            self.weights.layers[layer].class,
        );
        station.wait();
        stream.switch_to(class);
        let banks = stream
            .banks(class)
            .expect("only a class with banks is streamed");

        let start = Instant::now();
        let experts: Vec<&[Pair]> = pairs.chunk_by(|a, b| a.slot == b.slot).collect();
        for (group, bank) in experts.chunks(banks[0].slots).zip(banks.iter().cycle()) {
            let slots = || group.iter().enumerate();
            let moves: Vec<_> = slots()
                .map(|(slot, pairs)| (layer * self.weights.experts + pairs[0].slot, slot))
                .collect();
            self.pins.stream(moves, &bank.tensors, &stream.copier)?;
            // The other bank's job ran during that upload, and must end before the next one.
            station.wait();
            let mut pairs: Vec<Pair> = slots()
                .flat_map(|(slot, pairs)| pairs.iter().map(move |&pair| Pair { slot, ..pair }))
                .collect();
            if Some(stream.station) == home {
                start_at_home(station, work, bank, &mut pairs, false)?;
            } else {
                start_carried(station, work, &bank.tensors, None, &mut pairs)?;
            }
        }
        station.wait();
        stream
            .costs
            .record_stream(start.elapsed(), experts.len(), bytes);
        self.traffic[layer].streamed += experts.len() as u64;
        Ok(())
    }
}

fn start_at_home(
    station: &mut Station,
    work: &Work,
    bank: &Bank,
    pairs: &mut [Pair],
    may_write_all: bool,
) -> Result<()> {
    let (grid, capacity) = (work.grid, station.capacity(&work.region.program)?);
    // In a prefill, stand-ins for the misses would cost more than picking out the hits.
    let in_place = may_write_all
        && grid.cells() <= capacity
        && (!work.is_prefill || pairs.len() == grid.cells());
    match in_place
        .then(|| Job::in_place(pairs, grid, bank.slots))
        .flatten()
    {
        Some(job) => station.start_at_home(work, &bank.tensors, &job),
        None => share::rounds(pairs, capacity)
            .try_for_each(|round| station.start_at_home(work, &bank.tensors, &Job::list(round))),
    }
}

/// With `bank_slots`, a decode step keeps its tokens, and other slots of the bank stand in.
fn start_carried(
    station: &mut Station,
    work: &mut Work,
    bank: &[Tensor],
    bank_slots: Option<usize>,
    pairs: &mut [Pair],
) -> Result<()> {
    let (grid, capacity) = (work.grid, station.capacity(&work.region.program)?);
    let narrow = bank_slots
        .filter(|_| !work.is_prefill)
        .and_then(|slots| Job::narrow(pairs, grid, slots));
    match narrow.filter(|job| job.grid.cells() <= capacity) {
        Some(job) => station.start_carried(work, bank, job),
        None => share::rounds(pairs, capacity)
            .try_for_each(|round| station.start_carried(work, bank, Job::list(round))),
    }
}
