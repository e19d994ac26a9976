//! Surveys of real models' shapes.

use std::path::Path;

use berth_plan::{ContextLength, ContextSettings, KvType, Layer, Sample};
use berth_protocol::HostKernels;
use berth_test_models::{SHAPES, Shape, hollow};

use super::*;

pub fn spec(path: &Path, settings: &ContextSettings) -> ModelSpec {
    ModelSpec {
        parts: ModelParts { main: path.into() },
        settings: *settings,
        kernels: HostKernels::Berth,
        threads: None,
    }
}

fn survey(path: &Path, settings: &ContextSettings) -> Result<Survey, Error> {
    super::survey(&spec(path, settings))
}

fn settings(context: ContextLength, kv: KvType) -> ContextSettings {
    ContextSettings {
        context,
        kv,
        ..ContextSettings::default()
    }
}

#[test]
fn every_byte_of_a_file_is_counted_once() {
    let folder = tempfile::tempdir().unwrap();
    for name in SHAPES {
        let path = hollow(name, &folder);
        let found = survey(&path, &settings(ContextLength::Tokens(256), KvType::F16)).unwrap();
        let layers: u64 = found.layers.iter().map(Layer::weight_bytes).sum();
        let counted = layers + found.expert_bytes() + found.input + found.lazy + found.common;
        let files = ModelFiles::open(&path).unwrap();
        let tensors = files.tensors().iter();
        let in_file: u64 = tensors
            .map(|tensor| DummyDevice::padded(tensor.bytes))
            .sum();
        assert_eq!(counted, in_file, "{name}");
    }
}

#[test]
fn an_output_that_is_the_input_table_is_counted_on_both_sides_and_never_moves() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tied.gguf");
    let mut shape = Shape::named("qwen3-30b-a3b");
    shape
        .tensors
        .retain(|tensor| tensor.name != "output.weight");
    shape.write(&path);
    let found = survey(&path, &ContextSettings::default()).unwrap();
    let output = found.layers.last().unwrap();
    assert!(found.tied == found.input && output.weight_bytes() > found.tied);
    assert!(output.weights.iter().all(|weight| !weight.movable));
}

/// The largest context, and a refusal's advice, rest on sizes that were not measured.
#[test]
fn sizes_between_samples_are_close_to_measured_ones() {
    let bytes = |sample: Sample| sample.state.iter().sum::<u64>() + sample.compute.layers;
    let folder = tempfile::tempdir().unwrap();
    for name in SHAPES {
        let path = hollow(name, &folder);
        let search = survey(&path, &settings(ContextLength::Max, KvType::F16)).unwrap();
        for (context, kv) in [
            (8192, KvType::Q8_0),
            (search.trained_context / 4 * 3, KvType::F16),
        ] {
            let exact = survey(&path, &settings(ContextLength::Tokens(context), kv)).unwrap();
            let [read_off, measured] =
                [&search, &exact].map(|s| bytes(s.at(context, kv, 512).unwrap()));
            eprintln!(
                "{name} {context} {kv} {} {}",
                read_off >> 20,
                measured >> 20
            );
            assert!(
                read_off.abs_diff(measured) <= measured / 50,
                "{name} at {context} with {kv}: {read_off} against {measured}"
            );
        }
    }
}
