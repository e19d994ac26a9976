//! Sparse files with the headers of real models: their true sizes, and no room on disk.
//!
//! The figures in `shapes/` are those of the models' published configs. The quantisation types,
//! and a few keys that change no size, are our choice.

use std::fs::File;
use std::path::{Path, PathBuf};

use berth_store::gguf::{Metadata, TensorShape, TensorType, Value, write_sparse};
use serde::Deserialize;
use serde_json::{Map, Value as Json};

macro_rules! shapes {
    ($($name:literal,)*) => {
        pub const SHAPES: &[&str] = &[$($name,)*];
        const TEXTS: &[&str] = &[$(include_str!(concat!("../shapes/", $name, ".json")),)*];
    };
}

shapes! {
    "deepseek-v4-flash",
    "gpt-oss-20b",
    "nemotron-super-49b",
    "qwen3-30b-a3b",
    "qwen3.5-35b-a3b",
    "qwen3.8-flash-next",
}

/// Writes one of [`SHAPES`] as `NAME.gguf` in a folder.
#[track_caller]
pub fn hollow(name: &str, folder: impl AsRef<Path>) -> PathBuf {
    let path = folder.as_ref().join(format!("{name}.gguf"));
    Shape::named(name).write(&path);
    path
}

/// A header, which may be changed before it is written.
#[derive(Clone, Debug)]
pub struct Shape {
    pub metadata: Metadata,
    pub tensors: Vec<TensorShape>,
}

/// A tensor is `"name": ["type", dims...]`.
#[derive(Deserialize)]
struct ShapeFile {
    metadata: Map<String, Json>,
    tensors: Map<String, Json>,
    blocks: Vec<Blocks>,
}

/// Layers that have the same tensors.
#[derive(Deserialize)]
struct Blocks {
    layers: Vec<u32>,
    tensors: Map<String, Json>,
}

impl Shape {
    #[track_caller]
    pub fn named(name: &str) -> Self {
        let index = SHAPES
            .iter()
            .position(|&shape| shape == name)
            .expect("one of SHAPES");
        Self::parse(TEXTS[index])
    }

    #[track_caller]
    pub fn parse(json: &str) -> Self {
        let file: ShapeFile = serde_json::from_str(json).expect("a shape");
        let mut metadata = Metadata::default();
        for (key, json) in &file.metadata {
            metadata.set(key, value(json, false));
        }
        let mut layers: Vec<_> = file
            .blocks
            .iter()
            .flat_map(|blocks| {
                blocks
                    .layers
                    .iter()
                    .map(move |layer| (layer, &blocks.tensors))
            })
            .collect();
        layers.sort_by_key(|&(layer, _)| layer);
        let mut tensors: Vec<_> = file
            .tensors
            .iter()
            .map(|(name, json)| tensor(name.clone(), json))
            .collect();
        for (layer, own) in layers {
            tensors.extend(
                own.iter()
                    .map(|(name, json)| tensor(format!("blk.{layer}.{name}"), json)),
            );
        }
        Self { metadata, tensors }
    }

    #[track_caller]
    pub fn write(&self, path: &Path) {
        File::create(path)
            .and_then(|file| write_sparse(&file, &self.metadata, &self.tensors))
            .expect("a hollow model");
    }
}

/// Integers have 32 bits, except within `{"u64": ...}`.
fn value(json: &Json, wide: bool) -> Value {
    match json {
        Json::Bool(flag) => (*flag).into(),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => Value::Array(items.iter().map(|item| value(item, wide)).collect()),
        Json::Object(wrapper) => value(&wrapper["u64"], true),
        _ => match json.as_u64() {
            Some(number) if wide => number.into(),
            Some(number) => u32::try_from(number).expect("a 32-bit integer").into(),
            None => (json.as_f64().expect("a number") as f32).into(),
        },
    }
}

fn tensor(name: String, json: &Json) -> TensorShape {
    let (kind, dims) = json
        .as_array()
        .and_then(|items| items.split_first())
        .expect("a type and dimensions");
    TensorShape {
        name,
        kind: kind
            .as_str()
            .and_then(TensorType::from_name)
            .expect("a tensor type"),
        dims: dims
            .iter()
            .map(|dim| dim.as_u64().expect("a dimension"))
            .collect(),
    }
}
