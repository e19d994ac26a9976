//! Changes a request and keeps it JSON, which few changes to its bytes do.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use rand::prelude::*;
use serde_json::{Value, json};

/// A valid request for each API.
static SEEDS: LazyLock<Vec<Value>> =
    LazyLock::new(|| serde_json::from_str(include_str!("seeds.json")).unwrap());

/// The string literals of the readers, so that a new field is fuzzed without a change here.
static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../daemon/translations/src");
    let mut words = literals(&source);
    // serde_json reads the value of this key as JSON text.
    words.push("$serde_json::private::RawValue".into());
    words.sort();
    words.dedup();
    words
});

/// At the edges of the types that requests are read into.
const NUMBERS: &str = "0 1 -1 2 20 128 0.5 -0.0 1e-46 5e-324 2147483648 4294967295 4294967296 \
    -9223372036854775808 18446744073709551615 3.4028235e38 1e39 -1e308 1.797693134862315e308";

fn literals(path: &Path) -> Vec<String> {
    if let Ok(entries) = fs::read_dir(path) {
        let paths = entries.map(|entry| entry.unwrap().path());
        return paths.flat_map(|path| literals(&path)).collect();
    }
    let plain = |each: char| each.is_alphanumeric() || "_-.:".contains(each);
    let source = fs::read_to_string(path).unwrap();
    let words = source.split('"').filter(|text| text.chars().all(plain));
    words.map(String::from).collect()
}

/// `None` leaves this turn to libFuzzer's own mutations.
pub fn mutate(body: &[u8], seed: u32) -> Option<Vec<u8>> {
    let random = &mut SmallRng::seed_from_u64(seed.into());
    if random.random_ratio(1, 4) {
        return None;
    }
    let parsed = serde_json::from_slice(body).ok();
    let parsed = parsed.filter(|value: &Value| value.is_object() && !random.random_ratio(1, 50));
    let mut request = parsed.or_else(|| SEEDS.choose(random).cloned())?;
    for _ in 0..random.random_range(1..=3) {
        change(descend(&mut request, random), random);
    }
    serde_json::to_vec(&request).ok()
}

/// The value itself, or any within it.
fn descend<'a>(value: &'a mut Value, random: &mut SmallRng) -> &'a mut Value {
    let count = match &*value {
        Value::Array(items) => items.len(),
        Value::Object(object) => object.len(),
        _ => 0,
    };
    if count == 0 || random.random_ratio(1, 4) {
        return value;
    }
    let index = random.random_range(0..count);
    match value {
        Value::Object(object) => descend(object.values_mut().nth(index).unwrap(), random),
        items => descend(&mut items[index], random),
    }
}

fn change(value: &mut Value, random: &mut SmallRng) {
    match (random.random_range(0..16), value) {
        (0..8, Value::Object(object)) => drop(object.insert(word(random), any(random))),
        (8..12, Value::Object(object)) => object.retain(|_, _| random.random_ratio(3, 4)),
        (0..6, Value::Array(items)) => {
            items.insert(random.random_range(0..=items.len()), any(random));
        }
        (6..10, Value::Array(items)) => items.retain(|_| random.random_ratio(3, 4)),
        (10, Value::Array(items)) => {
            if let Some(item) = items.choose(random) {
                items.extend(vec![item.clone(); times(item.to_string().len(), random)]);
            }
        }
        (0..2, Value::String(text)) => *text = text.repeat(times(text.len(), random)),
        (2..8, Value::String(text)) => *text = word(random),
        (12, value) => *value = value.to_string().into(),
        (13, value) => {
            // Up to the readers' limit on depth, and on to serde_json's.
            let depths = [
                1,
                2,
                random.random_range(56..66),
                random.random_range(118..128),
            ];
            for _ in 0..*depths.choose(random).unwrap() {
                *value = Value::Array(vec![value.take()]);
            }
            *value = json!({ word(random): value.take() });
        }
        (_, value) => *value = any(random),
    }
}

/// How often to repeat something of this size: a few times, or enough to fill much of an input.
fn times(bytes: usize, random: &mut SmallRng) -> usize {
    (1 << random.random_range(0..16)) / (bytes + 1) + 1
}

fn word(random: &mut SmallRng) -> String {
    WORDS.choose(random).unwrap().clone()
}

fn any(random: &mut SmallRng) -> Value {
    match random.random_range(0..8) {
        0 => json!([null, true, false, [], {}, "\u{0}\n\"é𝄞"])[random.random_range(0..6)].take(),
        1 => serde_json::from_str(NUMBERS.split(' ').choose(random).unwrap()).unwrap(),
        // Floats just below the largest, which a parser may round up to infinity.
        2 => f64::from_bits(f64::MAX.to_bits() - random.random_range(0..8)).into(),
        3 | 4 => word(random).into(),
        _ => descend(&mut SEEDS.choose(random).unwrap().clone(), random).take(),
    }
}
