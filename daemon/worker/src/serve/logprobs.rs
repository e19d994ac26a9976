//! Log-probabilities under the model's own distribution.

use berth_ggml::{Token, Vocab};
use berth_protocol::{Logprob, TokenLogprobs};

/// JSON has no infinity; this is what OpenAI reports for a token that cannot occur.
const IMPOSSIBLE: f32 = -9999.0;

pub fn of(logits: &[f32], chosen: Token, alternatives: usize, vocab: Vocab) -> TokenLogprobs {
    let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits
        .iter()
        .map(|logit| f64::from((logit - peak).exp()))
        .sum();
    let describe = |token: usize| Logprob {
        bytes: vocab.bytes(token as Token, true),
        logprob: (logits[token] - peak - total.ln() as f32).max(IMPOSSIBLE),
    };

    let likelier = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
    let mut top: Vec<usize> = (0..logits.len()).collect();
    if alternatives < top.len() {
        top.select_nth_unstable_by(alternatives, likelier);
        top.truncate(alternatives);
    }
    top.sort_by(likelier);
    TokenLogprobs {
        chosen: describe(chosen as usize),
        top: top.into_iter().map(describe).collect(),
    }
}
