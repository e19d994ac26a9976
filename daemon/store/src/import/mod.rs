//! Converts a safetensors model of the Llama or Granite-MoE family to GGUF.
//!
//! The result must answer as transformers does. Whatever would make it differ is refused by name,
//! and where the small files show it, before the weights are fetched.

mod config;
mod document;
mod error;
mod tensors;
mod tokenizer;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::SafeTensors;

pub use document::DOCUMENTS;
pub use error::{ImportError, missing};
pub use values::Precision;

use crate::gguf::{Metadata, Writer};
use crate::store::at;
use config::Config;
use document::{CONFIG, Document, Documents, GENERATION, INDEX, WEIGHTS};
use error::{Result, refuse};

/// Change this with the output, so that pulling again converts again.
pub const CONVERTER_VERSION: &str = "import 1";

/// A model that can be imported, as far as its small files tell.
pub struct Import {
    config: Config,
    metadata: Metadata,
    pub weight_files: BTreeSet<String>,
}

impl Import {
    /// Takes those of [`DOCUMENTS`] that there are, by name.
    pub fn new(repo: &str, documents: BTreeMap<String, Vec<u8>>) -> Result<Self> {
        let documents = Documents(documents);
        let model = documents.required(CONFIG)?;
        let generation = documents.optional(GENERATION)?;
        let config = Config::read(&model)?;

        let mut metadata = config.metadata();
        metadata.set("general.name", repo);
        let configs = [&generation, &model];
        tokenizer::describe(&documents, &configs, config.vocabulary, &mut metadata)?;
        sampling_defaults(&generation, &mut metadata)?;

        let index: Option<BTreeMap<String, String>> =
            documents.optional(INDEX)?.get("weight_map")?;
        let weight_files = index.map_or_else(
            || [WEIGHTS.to_owned()].into(),
            |index| index.into_values().collect(),
        );
        Ok(Self {
            config,
            metadata,
            weight_files,
        })
    }

    /// `weights` are the `weight_files`, fetched. With no `precision`, each matrix keeps its own.
    pub fn convert(
        &self,
        weights: &[PathBuf],
        precision: Option<Precision>,
        output: &Path,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<()> {
        let maps: Vec<_> = weights
            .iter()
            .map(|path| map(path))
            .collect::<Result<_>>()?;
        let mut sources = BTreeMap::new();
        for (name, map) in self.weight_files.iter().zip(&maps) {
            let file = SafeTensors::deserialize(map)
                .or_else(|cause| refuse(format!("{name:?} is damaged: {cause}")))?;
            sources.extend(file.tensors());
        }
        let rope_factors = self.config.rope_factors();
        let conversions = tensors::conversions(&self.config, sources, &rope_factors, precision)?;

        let mut metadata = self.metadata.clone();
        let file_type = precision.unwrap_or(Precision::F16) as u32;
        metadata.set("general.file_type", file_type);
        let shapes: Vec<_> = conversions
            .iter()
            .map(|tensor| tensor.shape.clone())
            .collect();
        let total = shapes
            .iter()
            .filter_map(|shape| shape.kind.bytes(&shape.dims))
            .sum();
        let file = BufWriter::with_capacity(1 << 20, File::create(output).map_err(at(output))?);
        let mut writer = Writer::new(file, &metadata, &shapes).map_err(at(output))?;
        let (mut done, mut converter) = (0, values::Converter::default());
        for tensor in &conversions {
            for row in tensor.rows() {
                let Some(row) = converter.convert(row, tensor.from, tensor.to) else {
                    let (name, kind) = (&tensor.shape.name, tensor.shape.kind);
                    return refuse(format!(
                        "{name} has values that {kind} cannot hold (:BF16 has the range of F32)"
                    ));
                };
                writer.write_all(row).map_err(at(output))?;
                done += row.len() as u64;
            }
            progress(done, total);
        }
        writer.finish().map_err(at(output))?;
        Ok(())
    }
}

#[allow(unsafe_code)]
fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path).map_err(at(path))?;
    // SAFETY: the file lies in this pull's own folder, under the store's lock, so nothing changes it.
    Ok(unsafe { Mmap::map(&file) }.map_err(at(path))?)
}

/// The publisher's settings, for requests that leave them out.
fn sampling_defaults(generation: &Document, metadata: &mut Metadata) -> Result<()> {
    let names = [
        ("temperature", "temp"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    for (theirs, ours) in names {
        if let Some(value) = generation.get::<f32>(theirs)? {
            metadata.set(format!("general.sampling.{ours}"), value);
        }
    }
    if let Some(count) = generation.get::<i32>("top_k")? {
        metadata.set("general.sampling.top_k", count);
    }
    Ok(())
}
