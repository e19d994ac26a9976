//! The bounds on strings, integers and counts that a grammar can hold.

use serde_json::{Map, Value, json};

use super::pattern::{self, MOST_REPEATS};

pub type Node = Map<String, Value>;

/// A pattern outranks a format, and both outrank a length. Any other format only describes.
pub fn string(node: &Node, kept: &mut Node) {
    let text = |keyword| node.get(keyword).and_then(Value::as_str);
    if let Some(pattern) = text("pattern").and_then(pattern::enforceable) {
        kept.insert("pattern".into(), pattern.into());
    } else if let Some(format @ ("date" | "time" | "date-time" | "uuid")) = text("format") {
        kept.insert("format".into(), format.into());
    } else {
        keep_counts(node, ["minLength", "maxLength"], kept);
    }
}

pub fn integer(node: &Node, kept: &mut Node) {
    // JavaScript's exact integers, which its schema libraries give as bounds of every integer.
    const LARGEST: f64 = (1u64 << 53) as f64;
    let bound = |keyword| {
        node.get(keyword)?
            .as_f64()
            .map(|bound| bound.clamp(-LARGEST, LARGEST))
    };
    let least = [
        bound("minimum").map(f64::ceil),
        bound("exclusiveMinimum").map(|it| it.floor() + 1.0),
    ];
    let most = [
        bound("maximum").map(f64::floor),
        bound("exclusiveMaximum").map(|it| it.ceil() - 1.0),
    ];
    // The engine reads the inclusive bound alone; the other is listed as enforced.
    if let Some(least) = least.into_iter().flatten().map(|it| it as i64).max() {
        kept.extend([
            ("minimum".into(), json!(least)),
            ("exclusiveMinimum".into(), json!(least - 1)),
        ]);
    }
    if let Some(most) = most.into_iter().flatten().map(|it| it as i64).min() {
        kept.extend([
            ("maximum".into(), json!(most)),
            ("exclusiveMaximum".into(), json!(most + 1)),
        ]);
    }
}

pub fn keep_counts(node: &Node, keywords: [&str; 2], kept: &mut Node) {
    for keyword in keywords {
        let count = node.get(keyword).and_then(Value::as_u64);
        let count = count.filter(|&count| count <= MOST_REPEATS.into());
        kept.extend(count.map(|count| (keyword.into(), json!(count))));
    }
}
