//! How an answer is sampled, and where it ends.

use std::collections::BTreeMap;

use berth_protocol::{Reasoning, Sampling};
use serde_json::Value;

use crate::ApiError;
use crate::fields::Fields;

const MAX_ALTERNATIVES: u32 = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub fn token_limit(fields: &mut Fields, name: &str) -> Result<Option<u32>, ApiError> {
    fields.integer(name, 1..=u32::MAX)
}

/// How many other tokens come with each log-probability.
pub fn alternatives(fields: &mut Fields, name: &str) -> Result<Option<u32>, ApiError> {
    fields.integer(name, 0..=MAX_ALTERNATIVES)
}

pub fn effort(fields: &mut Fields, name: &str) -> Result<Reasoning, ApiError> {
    Ok(match fields.one_of(name, &EFFORTS)? {
        Some("none") => Reasoning {
            effort: None,
            budget: Some(0),
        },
        effort => Reasoning {
            effort: effort.map(String::from),
            budget: None,
        },
    })
}

pub fn stops(fields: &mut Fields, name: &str) -> Result<Vec<String>, ApiError> {
    let kind =
        format!("a string or a list of up to {MAX_STOPS}, each of at most {MAX_STOP_BYTES} bytes");
    let mut stops: Vec<String> = match fields.peek(name) {
        Some(Value::String(_)) => vec![fields.require(name, &kind)?],
        _ => fields.take(name, &kind)?.unwrap_or_default(),
    };
    // A form with its stop field left blank sends an empty string.
    stops.retain(|stop| !stop.is_empty());
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(fields.error(name, &format!("must be {kind}")));
    }
    Ok(stops)
}

pub fn sampling(fields: &mut Fields) -> Result<Sampling, ApiError> {
    Ok(Sampling {
        temperature: fields.number("temperature", Sampling::TEMPERATURE)?,
        top_p: fields.number("top_p", Sampling::SHARE)?,
        // Other servers turn it off with -1.
        top_k: fields
            .integer("top_k", -1..=i32::MAX)?
            .map(|count| count.max(0).unsigned_abs()),
        min_p: fields.number("min_p", Sampling::SHARE)?,
        repeat_penalty: fields.number("repeat_penalty", Sampling::REPEAT_PENALTY)?,
        presence_penalty: fields.number("presence_penalty", Sampling::PENALTY)?,
        frequency_penalty: fields.number("frequency_penalty", Sampling::PENALTY)?,
        seed: fields
            .integer("seed", i128::from(i64::MIN)..=u64::MAX.into())?
            .map(|seed| seed as u64),
        logit_bias: logit_bias(fields)?,
        ignore_eos: fields.flag("ignore_eos")?,
    })
}

fn logit_bias(fields: &mut Fields) -> Result<Vec<(i32, f32)>, ApiError> {
    const KIND: &str = "an object that gives token ids a number from -100 to 100";
    let biases: BTreeMap<i32, f32> = fields.take("logit_bias", KIND)?.unwrap_or_default();
    if biases
        .iter()
        .any(|(&token, bias)| token < 0 || bias.abs() > 100.0)
    {
        return Err(fields.error("logit_bias", &format!("must be {KIND}")));
    }
    Ok(biases.into_iter().collect())
}
