//! Opens any bytes as a model, as the supervisor does. An input is up to three shards.

#![no_main]

use std::collections::HashSet;
use std::fs;
use std::io::Write;
use std::path::PathBuf;

use berth_fuzz::{in_proportion, replace};
use berth_store::ModelFiles;
use berth_store::gguf::{
    Header, Metadata, SPLIT_COUNT, SPLIT_INDEX, SPLIT_TENSORS, TensorShape, TensorType, Writer,
    shard_suffix,
};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

/// Lies between two shards.
const SEPARATOR: &[u8] = b"<shard>";

fuzz_target!(|input: &[u8]| {
    let shards = split(input);
    let claimed_count = |shard: &&[u8]| {
        let header = in_proportion(input, || Header::read(*shard, shard.len() as u64));
        header.ok()?.metadata.u64(SPLIT_COUNT)
    };
    // Shards are found by name, so the names follow what the headers claim.
    let count = shards.iter().filter_map(claimed_count).max().unwrap_or(1);
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
    let folder = folder.unwrap();
    let write = |(index, shard): (u64, &&[u8])| {
        let path = folder.path().join(shard_suffix(index, count));
        fs::write(&path, shard).unwrap();
        path
    };
    let paths: Vec<PathBuf> = (0..).zip(&shards).map(write).collect();
    for path in paths {
        match in_proportion(input, || ModelFiles::open(&path)) {
            Ok(model) => check(input, &model),
            Err(error) => {
                let message = error.to_string();
                assert!(error.path.starts_with(&folder), "{message}");
                // The files are sound, so this would be a read past the end of one.
                assert!(!message.contains(".gguf cannot be read"), "{message}");
                assert!(!message.contains(char::is_control), "{message:?}");
            }
        }
    }
});

fn split(mut input: &[u8]) -> Vec<&[u8]> {
    let mut shards = Vec::new();
    while shards.len() < 2
        && let Some(end) = input
            .windows(SEPARATOR.len())
            .position(|at| at == SEPARATOR)
    {
        shards.push(&input[..end]);
        input = &input[end + SEPARATOR.len()..];
    }
    shards.push(input);
    shards
}

/// What an accepted model promises.
fn check(input: &[u8], model: &ModelFiles) {
    let length = |path| fs::metadata(path).unwrap().len();
    let lengths: Vec<_> = model.shards().iter().map(length).collect();
    assert_eq!(model.bytes(), lengths.iter().sum::<u64>());
    let mut names = HashSet::new();
    for tensor in model.tensors() {
        assert!(tensor.offset + tensor.bytes <= lengths[tensor.shard]);
        assert_eq!(tensor.kind.bytes(&tensor.dims), Some(tensor.bytes));
        assert!(tensor.dims.len() <= 4 && names.insert(&tensor.name));
    }
    let first = &model.tensors()[0];
    assert_eq!(model.tensor(&first.name), Some(first));
    assert!(model.vocabulary() <= Some(model.bytes()));
    let layers = model.metadata().of_architecture("block_count");
    std::hint::black_box(layers.map(|value| (value.as_u64(), value.as_str())));
    let key = in_proportion(input, || model.content_key()).unwrap();
    assert_eq!(key.len(), 32);

    // The worker and the engine are given only the first shard.
    let again = ModelFiles::open(model.path()).unwrap();
    assert_eq!(again.stamp(), model.stamp());
    assert_eq!(model.stamp().changed_shard(), None);
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    match seed % 4096 {
        0 => replace(data, &model(1, 2)),
        1 => replace(data, &model(2, 1)),
        // With this many tensors, the content key samples only some.
        2 => replace(data, &model(1, 257)),
        _ => fuzzer_mutate(data, size, max_size),
    }
});

/// A valid input to start from.
fn model(shards: u16, tensors_each: u16) -> Vec<u8> {
    let shard = |index: u16| {
        let mut metadata = Metadata::default();
        metadata.set("general.alignment", 2u32);
        if shards > 1 {
            metadata.set(SPLIT_INDEX, index);
            metadata.set(SPLIT_COUNT, shards);
            metadata.set(SPLIT_TENSORS, i32::from(shards * tensors_each));
        } else {
            metadata.set("general.architecture", "a");
            metadata.set("a.block_count", 1u32);
            metadata.set("a.flags", vec![true, false]);
            metadata.set("tokenizer.ggml.tokens", vec!["x", ""]);
            metadata.set("tokenizer.ggml.scores", vec![0.5f32]);
        }
        let shape = |number| TensorShape {
            name: format!("{index}.{number}"),
            kind: TensorType::Q4_0,
            dims: vec![32, 1],
        };
        let shapes: Vec<_> = (0..tensors_each).map(shape).collect();
        let mut writer = Writer::new(Vec::new(), &metadata, &shapes).unwrap();
        let bytes = shapes.len() * TensorType::Q4_0.block_bytes() as usize;
        writer.write_all(&vec![1; bytes]).unwrap();
        writer.finish().unwrap()
    };
    Vec::from_iter((0..shards).map(shard)).join(SEPARATOR)
}
