//! The requests that are timed. Both servers get the same ones, and only this side's clock counts.

use std::thread;
use std::time::Instant;

use berth_tests::Socket;
use berth_tests::prompts::UNSEEN;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};

use crate::Result;
use crate::model::Model;
use crate::server::{MODEL_NAME, PARALLEL};

pub const COMPLETIONS: &str = "/v1/completions";
pub const PREFILL_TOKENS: usize = 512;
const PREFIX_TOKENS: usize = 1000;
const SUFFIX_TOKENS: usize = 8;
const TOKENS_OF_EACH_CLIENT: usize = 64;

/// Random token ids from the middle of the vocabulary, as control tokens lie at its ends.
pub fn random_tokens(model: &Model, count: usize, seed: u64) -> Vec<u32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let middle = model.vocabulary / 8..model.vocabulary / 8 * 7;
    (0..count)
        .map(|_| rng.random_range(middle.clone()))
        .collect()
}

/// What one conversation holds by the end of [`Client::at_depth`].
pub fn tokens_at_depth(depth: usize, decoded: usize) -> usize {
    depth + PREFILL_TOKENS + SUFFIX_TOKENS + decoded + 1
}

pub struct Client<'m> {
    pub socket: Socket,
    pub model: &'m Model,
    /// Picks the prompts and seeds the sampling.
    pub round: u64,
}

/// Seconds from sending a request.
struct Timed {
    first: f64,
    last: f64,
    cached_tokens: usize,
    tokens: usize,
}

impl Timed {
    fn decode_rate(&self) -> f64 {
        (self.tokens - 1) as f64 / (self.last - self.first)
    }
}

impl Client<'_> {
    fn complete(&self, prompt: Value, tokens: usize) -> Timed {
        // Random weights would choose broken characters, which a server holds back.
        let banned = (0x80..=0xff).filter(|_| self.model.generated);
        let bias: Map<_, _> = banned.map(|id| (id.to_string(), json!(-100))).collect();
        let request = json!({
            "model": MODEL_NAME, "prompt": prompt, "max_tokens": tokens, "ignore_eos": true,
            "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": self.round,
            "logit_bias": bias, "stream": true, "stream_options": { "include_usage": true },
        });
        let start = Instant::now();
        let events = self.socket.post(COMPLETIONS, &request).events();
        let events: Vec<_> = events
            .map(|event| (start.elapsed().as_secs_f64(), event))
            .collect();
        let (last, closing) = events.last().expect("an event");
        let usage = &closing["usage"];
        assert_eq!(usage["completion_tokens"], tokens, "{closing}");
        let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64();
        Timed {
            first: events[0].0,
            last: *last,
            cached_tokens: cached.expect("a count of cached tokens") as usize,
            tokens,
        }
    }

    fn question(&self, number: usize) -> Value {
        json!(UNSEEN[(self.round as usize + number) % UNSEEN.len()])
    }

    /// Returns once the server has answered with a token.
    pub fn first_answer(&self) {
        self.complete(json!("Hello"), 1);
    }

    /// Lets the server touch its weights and buffers before anything is timed.
    pub fn warm_up(&self, tokens: usize) {
        self.complete(json!(random_tokens(self.model, 32, u64::MAX)), tokens);
    }

    /// Tokens a second, from the first token to the last.
    pub fn decode(&self, tokens: usize) -> f64 {
        self.complete(self.question(0), tokens + 1).decode_rate()
    }

    /// Tokens a second, of a prompt that the server has not seen.
    pub fn prefill(&self) -> f64 {
        self.prefill_of(PREFILL_TOKENS)
    }

    pub fn prefill_of(&self, tokens: usize) -> f64 {
        let seed = 2 * self.round + (((tokens ^ PREFILL_TOKENS) as u64) << 32);
        let timed = self.complete(json!(random_tokens(self.model, tokens, seed)), 1);
        (tokens - timed.cached_tokens) as f64 / timed.first
    }

    /// Prefill and then decode, in tokens a second, after `depth` tokens of context. Each prompt
    /// extends all of the last, since a recurrent state cannot be cut back to a shorter prefix.
    pub fn at_depth(&self, depth: usize, tokens: usize) -> Result<(f64, f64)> {
        let (prefilled, whole) = (
            depth + PREFILL_TOKENS,
            depth + PREFILL_TOKENS + SUFFIX_TOKENS,
        );
        let text = random_tokens(self.model, whole, 2 * self.round);
        let extend = |held: usize, length: usize, tokens| {
            let timed = self.complete(json!(text[..length]), tokens);
            match timed.cached_tokens {
                reused if reused == held => Ok(timed),
                reused => Err(format!("it reused {reused} tokens of a prefix of {held}")),
            }
        };
        self.complete(json!(text[..depth]), 1);
        let prefill = PREFILL_TOKENS as f64 / extend(depth, prefilled, 1)?.first;
        Ok((prefill, extend(prefilled, whole, tokens + 1)?.decode_rate()))
    }

    /// Tokens a second of all clients together, their short prompts included in the time.
    pub fn clients_at_once(&self) -> f64 {
        let start = Instant::now();
        thread::scope(|scope| {
            for number in 1..=PARALLEL {
                scope.spawn(move || self.complete(self.question(number), TOKENS_OF_EACH_CLIENT));
            }
        });
        (PARALLEL * TOKENS_OF_EACH_CLIENT) as f64 / start.elapsed().as_secs_f64()
    }

    /// Seconds to the first token, of prompts that differ from the last one only at the end.
    pub fn repeated_prefix(&self) -> f64 {
        let prefix = random_tokens(self.model, PREFIX_TOKENS, 2 * self.round + 1);
        let ask = |ending: u64| {
            let suffix = random_tokens(self.model, SUFFIX_TOKENS, u64::MAX - ending);
            self.complete(json!([&prefix[..], &suffix].concat()), 1)
                .first
        };
        ask(0);
        crate::table::median(&[1, 2, 3].map(ask))
    }
}
