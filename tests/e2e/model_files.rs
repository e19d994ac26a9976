//! Reading model files, good and bad.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::Path;

use berth_store::ModelFiles;
use berth_store::gguf::{Header, Metadata, TensorShape, Value, Writer};
use berth_test_models::{SHAPES, Shape, Spec, TensorType, hollow};
use nix::sys::stat::Mode;
use tempfile::tempdir;

const TOKENS: &str = "tokenizer.ggml.tokens";
const SCORES: &str = "tokenizer.ggml.scores";

/// Every kind of value, and tensors of every type whose sizes call for padding.
fn sample() -> (Metadata, Vec<TensorShape>, Vec<u8>) {
    let values: [Value; 15] = [
        1u8.into(),
        (-2i8).into(),
        3u16.into(),
        (-4i16).into(),
        5u32.into(),
        (-6i32).into(),
        7u64.into(),
        (-8i64).into(),
        0.5f32.into(),
        0.25f64.into(),
        true.into(),
        "Grüße".into(),
        vec!["a", ""].into(),
        vec![1i32, 2].into(),
        Value::Array(Vec::new()),
    ];
    let mut metadata = Metadata::default();
    values
        .into_iter()
        .enumerate()
        .for_each(|(index, value)| metadata.set(index.to_string(), value));
    metadata.set(TOKENS, vec!["one", "", "three"]);
    metadata.set(SCORES, vec![0.5f32; 3]);
    let shape = |&kind: &TensorType| TensorShape {
        name: kind.to_string(),
        kind,
        dims: vec![kind.block_values(), 3],
    };
    let shapes: Vec<_> = TensorType::ALL.iter().map(shape).collect();
    let data = shapes
        .iter()
        .flat_map(|shape| vec![shape.kind as u8 + 1; 3 * shape.kind.block_bytes() as usize]);
    let mut writer = Writer::new(Vec::new(), &metadata, &shapes).unwrap();
    writer.write_all(&data.collect::<Vec<_>>()).unwrap();
    (metadata, shapes, writer.finish().unwrap())
}

fn read(bytes: &[u8]) -> Result<Header, String> {
    Header::read(bytes, bytes.len() as u64).map_err(|error| error.to_string())
}

#[test]
fn what_is_written_reads_back_but_for_the_tokenizers_arrays() {
    let (mut metadata, shapes, bytes) = sample();
    let header = read(&bytes).unwrap();
    assert_eq!(header.vocabulary, Some(3));
    metadata.remove(TOKENS);
    metadata.remove(SCORES);
    assert_eq!(
        (header.metadata, header.tensors.len()),
        (metadata, shapes.len())
    );
    for (tensor, shape) in header.tensors.iter().zip(&shapes) {
        assert_eq!(
            (&tensor.name, tensor.kind, &tensor.dims),
            (&shape.name, shape.kind, &shape.dims)
        );
        let data = &bytes[tensor.offset as usize..][..tensor.bytes as usize];
        assert!(tensor.offset % 32 == 0 && data.iter().all(|&byte| byte == shape.kind as u8 + 1));
    }
}

#[test]
fn a_cut_at_any_byte_is_noticed() {
    let bytes = sample().2;
    let last = read(&bytes).unwrap().tensors.pop().unwrap();
    for length in 1..last.offset + last.bytes {
        let error = read(&bytes[..length as usize]).unwrap_err();
        assert!(error.contains("cut off"), "at {length}: {error}");
    }
}

#[test]
fn a_damaged_header_is_refused_or_stays_within_the_file() {
    let bytes = sample().2;
    for at in 0..read(&bytes).unwrap().bytes as usize {
        for damage in [&[0xff; 8][..], &[0x7f], &[0], &[9]] {
            let mut bytes = bytes.clone();
            bytes[at..][..damage.len()].copy_from_slice(damage);
            let tensors = read(&bytes)
                .map(|header| header.tensors)
                .unwrap_or_default();
            assert!(
                tensors
                    .iter()
                    .all(|tensor| tensor.offset + tensor.bytes <= bytes.len() as u64)
            );
        }
    }
}

#[track_caller]
fn assert_refused(opened: &Path, named: &Path, cause: &str) {
    let error = ModelFiles::open(opened).unwrap_err().to_string();
    assert!(
        error.starts_with(named.to_str().unwrap()) && error.contains(cause),
        "{error}"
    );
}

#[test]
fn a_bad_file_is_named_with_its_cause() {
    let folder = tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let whole = fs::read(Spec::dense().write(path("whole"))).unwrap();
    fs::write(path("empty"), "").unwrap();
    fs::write(path("cut"), &whole[..whole.len() - 1]).unwrap();
    fs::write(path("page"), "<!DOCTYPE html>").unwrap();
    fs::write(path("old"), b"GGUF\x01\0\0\0").unwrap();
    // Long enough for its claim, which would take a terabyte to read.
    let boast = [
        &b"GGUF\x03\0\0\0"[..],
        &[0, 1, 1u64 << 39].map(u64::to_le_bytes).concat(),
    ]
    .concat();
    fs::write(path("boast"), boast).unwrap();
    File::options()
        .write(true)
        .open(path("boast"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();
    fs::create_dir(path("folder")).unwrap();
    nix::unistd::mkfifo(&path("pipe"), Mode::S_IRWXU).unwrap();
    for (name, cause) in [
        ("absent", "does not exist"),
        ("empty", "is empty"),
        ("cut", &*format!("its tensors need {}", whole.len())),
        ("page", "not a GGUF file: it begins with \"<!DO\""),
        ("old", "version 1"),
        ("boast", "damaged header"),
        ("folder", "is a folder"),
        ("pipe", "not a regular file"),
    ] {
        assert_refused(&path(name), &path(name), cause);
    }
}

#[test]
fn any_shard_opens_all_and_a_wrong_one_is_named() {
    let folder = tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let whole = ModelFiles::open(Spec::dense().write(path("whole.gguf"))).unwrap();
    let first = Spec {
        shards: 3,
        bare_first_shard: true,
        ..Spec::dense()
    }
    .write(path("m.gguf"));
    let (second, third) = (path("m-00002-of-00003.gguf"), path("m-00003-of-00003.gguf"));

    let split = ModelFiles::open(&third).unwrap();
    assert_eq!(split.shards(), [&*first, &second, &third]);
    assert_eq!(split.metadata().architecture(), Some("llama"));
    assert_eq!(
        split.bytes(),
        split
            .shards()
            .iter()
            .map(|path| fs::metadata(path).unwrap().len())
            .sum::<u64>()
    );
    let contents = |model: &ModelFiles| {
        let files: Vec<_> = model
            .shards()
            .iter()
            .map(|path| fs::read(path).unwrap())
            .collect();
        let tensors = model.tensors().iter();
        tensors
            .map(|tensor| {
                files[tensor.shard][tensor.offset as usize..][..tensor.bytes as usize].to_vec()
            })
            .collect::<Vec<_>>()
    };
    assert!(contents(&split) == contents(&whole));

    fs::rename(&second, path("renamed.gguf")).unwrap();
    assert_refused(&first, &second, "shard 2 of 3");
    assert_refused(
        &path("renamed.gguf"),
        &path("renamed.gguf"),
        "-00002-of-00003.gguf",
    );
    symlink(&third, &second).unwrap();
    assert_refused(&first, &second, "does not belong");
}

#[test]
fn the_key_follows_the_content_and_the_stamp_the_file() {
    let folder = tempdir().unwrap();
    let open = |name: &str, seed| {
        ModelFiles::open(
            Spec {
                seed,
                ..Spec::dense()
            }
            .write(folder.path().join(name)),
        )
        .unwrap()
    };
    let (model, copy, other) = (open("a", 0), open("b", 0), open("c", 1));
    assert_eq!(model.content_key().unwrap(), copy.content_key().unwrap());
    assert_ne!(model.content_key().unwrap(), other.content_key().unwrap());

    let is_current = |files: &ModelFiles| {
        ModelFiles::open(files.path()).is_ok_and(|now| now.stamp() == files.stamp())
    };
    assert!(is_current(&model) && is_current(&copy));
    File::options()
        .write(true)
        .open(copy.path())
        .unwrap()
        .write_all_at(b"x", copy.bytes())
        .unwrap();
    fs::rename(other.path(), model.path()).unwrap();
    assert!(![model, copy, other].iter().any(is_current));
}

#[test]
fn hollow_models_have_real_sizes_and_take_no_room() {
    let folder = tempdir().unwrap();
    for name in SHAPES {
        let model = ModelFiles::open(hollow(name, folder.path())).unwrap();
        assert_eq!(model.metadata(), &Shape::named(name).metadata);
        assert!(
            model.bytes() > 10 << 30
                && fs::metadata(model.path()).unwrap().blocks() * 512 < 1 << 20,
            "{name}"
        );
    }
}
