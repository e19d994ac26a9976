//! The gated delta rule against float64.

use berth_kernels::{DeltaNet, Heads};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::{UNTOUCHED, every_set, floats, heads, relative_error, widened};

fn row(of: &Heads<f32>, token: usize, head: usize) -> Vec<f64> {
    widened(&of.data[token * of.position_stride + head % of.count * of.head_stride..][..of.width])
}

/// The results, and the last state.
fn reference(net: &DeltaNet) -> (Vec<f64>, Vec<f64>) {
    let (mut results, mut state, width) = (Vec::new(), widened(net.state), net.values.width);
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    for token in 0..net.values.positions {
        for (head, square) in state.chunks_mut(width * width).enumerate() {
            let [query, key, values, decays, beta] =
                [net.queries, net.keys, net.values, net.decays, net.betas]
                    .map(|of| row(&of, token, head));
            for (cells, value) in square.chunks_mut(width).zip(values) {
                (cells.iter_mut().zip(decays.iter().cycle()))
                    .for_each(|(cell, decay)| *cell *= decay.exp());
                let delta = (value - dot(cells, &key)) * beta[0];
                (cells.iter_mut().zip(&key)).for_each(|(cell, key)| *cell += delta * key);
                results.push(dot(cells, &query) / (width as f64).sqrt());
            }
        }
    }
    (results, state)
}

#[test]
fn the_delta_rule_agrees_with_float64() {
    let random = &mut SmallRng::seed_from_u64(0);
    for (tokens, key_heads, count, width, decay_width) in
        [(1, 2, 4, 64, 1), (19, 2, 6, 32, 1), (7, 3, 3, 96, 96)]
    {
        // A key is about as long as 1.
        let size = (3.0 / width as f32).sqrt();
        let [queries, keys] =
            [(); 2].map(|()| floats(tokens * key_heads * width, -size..size, random));
        let [values, state] =
            [tokens, width].map(|rows| floats(rows * count * width, -1.0..1.0, random));
        let mut decays = floats(tokens * count * decay_width, -0.5..0.0, random);
        // One that forgets everything.
        decays[1] = -1000.0;
        let betas = floats(tokens * count, 0.0..1.0, random);
        let net = DeltaNet {
            queries: heads(&queries, key_heads, width, width),
            keys: heads(&keys, key_heads, width, width),
            values: heads(&values, count, width, width),
            decays: heads(&decays, count, decay_width, decay_width),
            betas: heads(&betas, count, 1, 1),
            state: &state,
        };
        let expected = reference(&net);
        for (name, kernels) in every_set(2) {
            let (mut output, mut state) =
                (vec![UNTOUCHED; values.len()], vec![UNTOUCHED; state.len()]);
            kernels.advance(&net, &mut output, &mut state);
            let errors = [
                relative_error(&output, &expected.0),
                relative_error(&state, &expected.1),
            ];
            assert!(
                errors.iter().all(|&error| error < 1e-5),
                "{name}, {width}: {errors:?}"
            );
        }
    }
}
