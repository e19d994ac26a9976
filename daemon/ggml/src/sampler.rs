//! Picks the next token from the logits.

use crate::{Token, Vocab, sys};

/// How many of the latest tokens `repeat_penalty` looks at.
const REPEAT_WINDOW: i32 = 64;

#[derive(Clone, Debug)]
pub struct SamplerOptions {
    /// 0 always takes the likeliest token.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub seed: u64,
    pub logit_bias: Vec<(Token, f32)>,
    /// The most tokens that will be picked; presence and frequency count over all of them.
    pub longest_answer: u32,
}

#[derive(Debug)]
pub struct Sampler {
    chain: *mut sys::llama_sampler,
    logit_bias: Vec<(Token, f32)>,
    /// How many of the likeliest tokens can be picked, if nothing but their logits decides that.
    contenders: Option<usize>,
    candidates: Vec<sys::llama_token_data>,
}

// SAFETY: the chain is owned data, tied to no thread.
unsafe impl Send for Sampler {}

impl Sampler {
    pub fn new(vocab: Vocab, options: SamplerOptions) -> Self {
        let size = vocab.size() as i32;
        // The engine takes 32 bits, and the largest value to mean a random seed.
        let seed = (options.seed % u64::from(u32::MAX)) as u32;
        // A smaller temperature would overflow the logits, and picks the same token.
        let greedy = options.temperature < 1e-6;
        let penalties = [
            options.repeat_penalty - 1.0,
            options.frequency_penalty,
            options.presence_penalty,
        ];
        let raises =
            penalties != [0.0; 3] || options.logit_bias.iter().any(|&(_, bias)| bias > 0.0);
        let kept = if greedy { 1 } else { options.top_k as usize };
        let contenders = (kept > 0 && !raises).then_some(kept + options.logit_bias.len());
        // SAFETY: plain values go in, and the chain takes over each sampler that is added.
        let chain = unsafe {
            let chain =
                sys::llama_sampler_chain_init(sys::llama_sampler_chain_params { no_perf: true });
            let add = |sampler| sys::llama_sampler_chain_add(chain, sampler);
            let penalise = |window, repeat, frequency, presence| {
                add(sys::llama_sampler_init_penalties(
                    size, window, repeat, frequency, presence,
                ))
            };
            let (frequency, presence) = (options.frequency_penalty, options.presence_penalty);
            penalise(REPEAT_WINDOW, options.repeat_penalty, 0.0, 0.0);
            penalise(options.longest_answer as i32, 1.0, frequency, presence);
            if greedy {
                add(sys::llama_sampler_init_greedy());
            } else {
                add(sys::llama_sampler_init_top_k(
                    options.top_k.min(size as u32) as i32,
                ));
                add(sys::llama_sampler_init_temp(options.temperature));
                add(sys::llama_sampler_init_top_p(options.top_p, 1));
                add(sys::llama_sampler_init_min_p(options.min_p, 1));
                add(sys::llama_sampler_init_dist(seed));
            }
            chain
        };
        Self {
            chain,
            logit_bias: options.logit_bias,
            contenders,
            candidates: Vec::new(),
        }
    }

    /// `None` if every token is ruled out, or a logit is no number, as after an overflow in the model.
    pub fn pick(&mut self, logits: &[f32]) -> Option<Token> {
        if logits
            .iter()
            .fold(false, |found, logit| found | logit.is_nan())
        {
            return None;
        }
        self.candidates.clear();
        // Listing and sorting the whole vocabulary would take longer than a layer of a small model.
        let threshold = self
            .contenders
            .map_or(f32::NEG_INFINITY, |count| threshold_for_top(logits, count));
        let threshold = threshold.max(f32::MIN);
        let listed = (0..).zip(logits).filter(|&(_, &logit)| logit >= threshold);
        self.candidates
            .extend(listed.map(|(id, &logit)| sys::llama_token_data { id, logit, p: 0.0 }));
        for &(token, bias) in &self.logit_bias {
            if let Ok(index) = self
                .candidates
                .binary_search_by_key(&token, |candidate| candidate.id)
            {
                self.candidates[index].logit += bias;
            }
        }
        self.candidates
            .retain(|candidate| candidate.logit > f32::NEG_INFINITY);
        if self.candidates.is_empty() {
            return None;
        }
        let mut list = sys::llama_token_data_array {
            data: self.candidates.as_mut_ptr(),
            size: self.candidates.len(),
            selected: -1,
            sorted: false,
        };
        // SAFETY: `list` describes the candidates, and afterwards `size` entries at `data` are valid.
        unsafe {
            sys::llama_sampler_apply(self.chain, &mut list);
            let picked =
                std::slice::from_raw_parts(list.data, list.size).get(list.selected as usize)?;
            Some(picked.id)
        }
    }

    /// Counts a token of the answer towards the penalties.
    pub fn accept(&mut self, token: Token) {
        // SAFETY: the chain is live, and takes any token.
        unsafe { sys::llama_sampler_accept(self.chain, token) }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        // SAFETY: we own the chain.
        unsafe { sys::llama_sampler_free(self.chain) }
    }
}

/// A value that none of the `count` largest lies below: the least of as many runs' peaks.
fn threshold_for_top(logits: &[f32], count: usize) -> f32 {
    let mut peaks = [f32::NEG_INFINITY; 256];
    for run in logits.chunks(peaks.len()) {
        for (peak, &logit) in peaks.iter_mut().zip(run) {
            *peak = if logit > *peak { logit } else { *peak };
        }
    }
    if count > peaks.len() {
        return f32::NEG_INFINITY;
    }
    *peaks
        .select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a))
        .1
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_threshold_keeps_the_largest_and_few_others() {
        let logits: Vec<f32> = (0..5000)
            .map(|index| (index * 2741 % 5000) as f32)
            .collect();
        let kept = |count| {
            let threshold = super::threshold_for_top(&logits, count);
            logits.iter().filter(|&&logit| logit >= threshold).count()
        };
        assert_eq!((kept(1), kept(257)), (1, 5000));
        assert!((40..80).contains(&kept(40)));
    }
}
