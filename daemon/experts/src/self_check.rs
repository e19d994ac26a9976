//! Checks at load that each device computes a real layer's experts as the host does.

use berth_ggml::{Device, sys};
use bytemuck::{cast_slice, cast_slice_mut};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::arena::{Arena, place_in};
use crate::costs::Streaming;
use crate::dispatch::Dispatcher;
use crate::expert_batch::Assignment;
use crate::fused_ffn::FusedFfn;
use crate::pieces::{ExpertPiece, Piece};
use crate::program::FfnProgram;
use crate::run::SubgraphRun;
use crate::subgraph::ExpertSubgraph;
use crate::{Error, Result};

/// A decode step and a prefill, which take other paths and other kernels.
const STEPS: [(usize, bool); 2] = [(1, false), (24, true)];
/// Relative to a row's length. Activations of 8 bits differ by 0.02, and some cards use 4. A row of
/// another expert differs by 1.4, and one that was never written by 1.
const TOLERANCE: f32 = 0.4;

/// What the engine's graph does in a layer.
#[derive(Clone, Debug)]
pub(crate) struct LayerProgram {
    pub program: FfnProgram,
    pub used: usize,
    /// `None` is the host.
    pub dense_device: Option<Device>,
}

/// Tries each device on one layer of each layout. `programs` has one for each layer that runs.
pub(crate) fn run(dispatcher: &mut Dispatcher, programs: &[Option<LayerProgram>]) -> Result<()> {
    let (uses, streaming) = (dispatcher.uses.clone(), dispatcher.streaming);
    (dispatcher.uses.is_frozen, dispatcher.streaming) = (false, Streaming::Always);
    for station in 0..dispatcher.devices.stations.len() {
        for layout in 0..dispatcher.weights.layouts.len() {
            let cases = programs.iter().enumerate().filter_map(|(layer, program)| {
                let program = program.as_ref()?;
                let (rank, experts) = choose(dispatcher, station, layer, program)?;
                (dispatcher.weights.layers[layer].layout == layout)
                    .then_some((rank, layer, program, experts))
            });
            if let Some((_, layer, program, experts)) = cases.min_by_key(|case| !case.0) {
                (STEPS.into_iter()).try_for_each(|step| {
                    check(dispatcher, station, (layer, program), &experts, step)
                })?;
            }
        }
    }
    (dispatcher.uses, dispatcher.streaming) = (uses, streaming);
    dispatcher.traffic.fill(Default::default());
    (dispatcher
        .devices
        .stations
        .iter_mut()
        .filter_map(|it| it.stream.as_mut()))
    .for_each(|stream| stream.costs = Default::default());
    Ok(())
}

/// A few of the station's experts in turn with a few of the host's, and how much of the station's
/// work they would try. `None` if it has no part in this layer.
fn choose(
    dispatcher: &Dispatcher,
    station: usize,
    layer: usize,
    program: &LayerProgram,
) -> Option<(u8, Vec<usize>)> {
    let (weights, devices) = (&dispatcher.weights, &dispatcher.devices);
    let place = |id| dispatcher.residency.find(layer * weights.experts + id);
    let lying_on = |wanted: Option<usize>| {
        let lies_there = move |&id: &usize| place(id).map(|it| devices.buffers[it.0].0) == wanted;
        (0..weights.experts)
            .filter(lies_there)
            .take(program.used)
            .enumerate()
    };
    let dense =
        (devices.stations.iter()).position(|it| Some(it.queue.device) == program.dense_device);
    let streamer = devices.streamer(dense, weights.layers[layer].layout);
    let streams = streamer.is_some_and(|it| it.0 == station) && lying_on(None).count() > 0;
    let holds = lying_on(Some(station)).count() > 0;

    let mut chosen = Vec::from_iter(lying_on(Some(station)).chain(lying_on(None)));
    chosen.sort_by_key(|it| it.0);
    let mut experts = Vec::from_iter(chosen.into_iter().map(|it| it.1));
    let others = Vec::from_iter((0..weights.experts).filter(|id| !experts.contains(id)));
    experts.extend(&others[..program.used.saturating_sub(experts.len())]);
    let rank = 4 * u8::from(holds) + 2 * u8::from(dense == Some(station)) + u8::from(streams);
    (holds || streams).then_some((rank, experts))
}

fn check(
    dispatcher: &mut Dispatcher,
    station: usize,
    (layer, known): (usize, &LayerProgram),
    experts: &[usize],
    (tokens, reads_prompt): (usize, bool),
) -> Result<()> {
    let (program, used, width) = (&known.program, known.used, known.program.output_width());
    let arena = Arena::new(3);
    let inputs = if program.input_per_assignment {
        used
    } else {
        1
    };
    let tensors = [
        arena.tensor(sys::GGML_TYPE_F32, [program.input_width, inputs, tokens]),
        arena.tensor(sys::GGML_TYPE_I32, [used, tokens, 1]),
        arena.tensor(sys::GGML_TYPE_F32, [width, used, tokens]),
    ];
    let buffer_type = known
        .dense_device
        .map_or_else(Device::cpu, Ok)?
        .buffer_type();
    let mut memory = Vec::new();
    for tensor in tensors {
        let buffer = buffer_type.allocate(tensor.alloc_size(buffer_type))?;
        buffer.zero();
        place_in(tensor, &buffer, 0);
        memory.push(buffer);
    }
    let [input, ids, output] = tensors;
    // SAFETY: the tensor is new, so nothing else refers to it.
    unsafe { (*output.raw()).flags |= sys::GGML_TENSOR_FLAG_COMPUTE as i32 };
    let mut random = SmallRng::seed_from_u64(0);
    let values = (0..input.bytes() / size_of::<f32>()).map(|_| random.random_range(-1.0..1.0));
    let values: Vec<f32> = values.collect();
    let mut assignments = Vec::from_iter((0..used * tokens).map(|row| Assignment {
        row,
        slot: experts[(row / used + row % used) % experts.len()],
    }));
    input.write(0, cast_slice(&values));
    ids.write(
        0,
        cast_slice(&Vec::from_iter(assignments.iter().map(|it| it.slot as i32))),
    );

    let subgraph = ExpertSubgraph {
        layer,
        input,
        ids,
        output,
        program: program.clone(),
        fused: FusedFfn::of(program, &dispatcher.weights.layers[layer].tensors),
    };
    let run = SubgraphRun {
        input: &values,
        ..SubgraphRun::new(&subgraph, reads_prompt)
    };
    let [mut expected, mut got] = [(); 2].map(|()| vec![0.0; width * used * tokens]);
    (dispatcher.host).compute(&run, &dispatcher.weights, &mut assignments)?;
    dispatcher.host.queue.results.copy_to(&mut expected, width);
    dispatcher.abandon();

    let piece = ExpertPiece {
        subgraph,
        nodes: None,
        meanwhile: None,
    };
    dispatcher.reads_prompt = reads_prompt;
    dispatcher.run(&[Piece::Experts(piece.into())], known.dense_device)?;
    dispatcher.abandon();
    output.read(cast_slice_mut(&mut got));
    match agree(&got, &expected, width) {
        true => Ok(()),
        false => Err(Error::Miscomputed {
            device: dispatcher.devices.stations[station].queue.name.clone(),
            layer: dispatcher.weights.layers[layer].number,
            step: if reads_prompt {
                "a prompt"
            } else {
                "one token"
            },
        }),
    }
}

fn agree(got: &[f32], expected: &[f32], width: usize) -> bool {
    let square = |row: &[f32]| row.iter().map(|it| it * it).sum::<f32>();
    let mean = square(expected) / (expected.len() / width) as f32;
    let is_close = |(got, expected): (&[f32], &[f32])| {
        let error: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        // An expert whose rows are nearly zero has little but rounding in them.
        error <= TOLERANCE.powi(2) * square(expected).max(mean / 4.0)
    };
    // Weights that give no numbers on the host are no fault of the device's.
    !mean.is_finite() || got.chunks(width).zip(expected.chunks(width)).all(is_close)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_agrees_and_one_wrong_missing_or_undefined_row_does_not() {
        let expected = [1.0, -2.0, 2.0, 1.0, 0.0, 0.001];
        assert!(agree(&[1.1, -2.1, 1.9, 1.1, 0.01, 0.0], &expected, 2));
        for row in [[1.0, -2.0], [0.0, 0.0], [f32::NAN, 1.0]] {
            assert!(!agree(
                &[1.0, -2.0, row[0], row[1], 0.0, 0.001],
                &expected,
                2
            ));
        }
    }
}
