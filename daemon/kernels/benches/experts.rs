//! The expert kernels alone, on Granite's shape, beside the read bandwidth of the same threads.
//!
//! Arguments: the number of threads (default: all), then any formats to keep to.

#[allow(dead_code)]
#[path = "../tests/reference/blocks.rs"]
mod blocks;

use std::hint::black_box;
use std::time::Instant;

use berth_kernels::{
    Activation, Assignment, ExpertLayer, Format, Instructions, Kernels, Projection,
};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::index::sample;

const WIDTH: usize = 1024;
const HIDDEN: usize = 512;
const USED: usize = 8;
const PER_LAYER: usize = 32;
/// Far more than any CPU's cache holds.
const LAYERS: usize = 32;
const ROUNDS: usize = 9;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Touches every cache line and does nothing else. A core may need several strips to keep the
/// memory busy.
fn read<const STRIPS: usize>(bytes: &[u8]) -> u8 {
    let length = bytes.len() / STRIPS;
    let strips: [_; STRIPS] = std::array::from_fn(|index| &bytes[index * length..][..length]);
    (0..length).step_by(64).fold(0, |sum, at| {
        strips.iter().fold(sum, |sum, strip| sum ^ strip[at])
    })
}

/// Bytes a second, with each thread reading its own part of each matrix.
fn read_bandwidth(matrices: &[Vec<u8>; 3], threads: usize, read: fn(&[u8]) -> u8) -> f64 {
    let start = Instant::now();
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let parts = matrices
                .iter()
                .flat_map(move |bytes| bytes.chunks(bytes.len().div_ceil(threads)).nth(thread));
            scope.spawn(move || parts.for_each(|part| _ = black_box(read(part))));
        }
    });
    matrices.iter().map(Vec::len).sum::<usize>() as f64 / start.elapsed().as_secs_f64()
}

/// Seconds for `steps` steps of `tokens` through every layer, and the bytes of the experts used.
fn time(
    kernels: &mut Kernels,
    layer: &ExpertLayer,
    tokens: usize,
    steps: usize,
    random: &mut SmallRng,
) -> (f64, f64) {
    let input: Vec<f32> = (0..tokens * WIDTH)
        .map(|index| (index as f32).sin())
        .collect();
    let mut output = vec![1.0; tokens * USED * WIDTH];
    let choose = |layer| {
        (0..tokens)
            .flat_map(|_| sample(random, PER_LAYER, USED))
            .map(|id| layer * PER_LAYER + id)
            .collect()
    };
    let choices: Vec<Vec<usize>> = (0..LAYERS)
        .cycle()
        .take(steps * LAYERS)
        .map(choose)
        .collect();
    let start = Instant::now();
    for experts in &choices {
        kernels.take_input(layer, &input);
        let assignments = (0..).zip(experts).map(|(output, &expert)| Assignment {
            expert,
            input: output / USED,
            output,
        });
        kernels.run(layer, assignments, &mut output);
    }
    let seconds = start.elapsed().as_secs_f64();
    let distinct: usize = choices
        .iter()
        .map(|experts| std::collections::BTreeSet::from_iter(experts).len())
        .sum();
    (
        seconds,
        (distinct * 3 * layer.up.format.row_bytes(WIDTH * HIDDEN)) as f64,
    )
}

fn main() {
    let arguments: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .collect();
    let every_core = || std::thread::available_parallelism().map_or(1, usize::from);
    let threads = arguments.first().map_or_else(every_core, |count| {
        count.parse().expect("a number of threads")
    });
    let wanted = |format: &Format| {
        arguments.len() < 2
            || arguments
                .iter()
                .any(|name| name.eq_ignore_ascii_case(format.name()))
    };
    let random = &mut SmallRng::seed_from_u64(0);

    println!("{threads} threads, medians of {ROUNDS}");
    println!(
        "| Instructions | Format | Read, GB/s | 1 token, GB/s | Of read | 4 tokens, GB/s | 128 tokens, GMAC/s |"
    );
    for format in Format::ALL.iter().copied().filter(wanted) {
        let matrices = [(); 3].map(|()| {
            blocks::random(format, PER_LAYER * WIDTH * HIDDEN, 0.05, random).repeat(LAYERS)
        });
        let projection = |index: usize, columns, rows| {
            Projection::plain(format, &matrices[index], columns, rows)
        };
        let mut activation = Activation::default();
        let gate = activation.silu(Activation::GATE);
        activation.multiply(gate, Activation::UP);
        let layer = ExpertLayer {
            gate: Some(projection(0, WIDTH, HIDDEN)),
            up: projection(1, WIDTH, HIDDEN),
            activation: &activation,
            down: projection(2, HIDDEN, WIDTH),
        };
        for instructions in Instructions::available() {
            let kernels = &mut Kernels::new(instructions, threads);
            let rounds: Vec<[f64; 5]> = (0..ROUNDS)
                .map(|_| {
                    // The kernels' threads spin for a moment before they sleep.
                    std::thread::sleep(std::time::Duration::from_millis(20));
                    let ways = [read::<1>, read::<2>, read::<4>, read::<8>];
                    let read = ways
                        .map(|way| read_bandwidth(&matrices, threads, way))
                        .into_iter()
                        .fold(0.0, f64::max);
                    let [one, four] = [(1, 8), (4, 2)]
                        .map(|(tokens, steps)| time(kernels, &layer, tokens, steps, random));
                    let [one, four] = [one, four].map(|(seconds, bytes)| bytes / seconds);
                    let batch = (128 * LAYERS * USED * 3 * WIDTH * HIDDEN) as f64
                        / time(kernels, &layer, 128, 1, random).0;
                    [
                        read / 1e9,
                        one / 1e9,
                        100.0 * one / read,
                        four / 1e9,
                        batch / 1e9,
                    ]
                })
                .collect();
            let [read, one, share, four, batch] = [0, 1, 2, 3, 4]
                .map(|column| median(rounds.iter().map(|round| round[column]).collect()));
            println!(
                "| {} | {} | {read:.1} | {one:.1} | {share:.0}% | {four:.1} | {batch:.0} |",
                instructions.name(),
                format.name()
            );
        }
    }
}
