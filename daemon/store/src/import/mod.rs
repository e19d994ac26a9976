//! Converts a safetensors model of the Llama or Granite-MoE family to GGUF.
//!
//! The result must answer as transformers does. Whatever would make it differ is refused by name,
//! and where the small files show it, before the weights are fetched.

mod config;
mod document;
mod tensors;
mod tokenizer;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::SafeTensors;

pub use values::Precision;

use crate::StoreError;
use crate::gguf::{Metadata, Writer};
use crate::store::at;
use config::Config;
use document::{Document, Documents};

const CONFIG: &str = "config.json";
const GENERATION: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const INDEX: &str = "model.safetensors.index.json";
const WEIGHTS: &str = "model.safetensors";

/// The small files that an import reads, where the repository has them.
pub const DOCUMENTS: [&str; 6] = [
    CONFIG,
    GENERATION,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TEMPLATE,
    INDEX,
];

/// Change this with the output, so that pulling again converts again.
pub const RECIPE: &str = "import 1";

#[derive(Debug)]
pub enum ImportError {
    Refused(String),
    Store(StoreError),
}

impl ImportError {
    /// Adds to a refusal's reason.
    pub fn with(self, more: &str) -> Self {
        match self {
            Self::Refused(reason) => Self::Refused(reason + more),
            other => other,
        }
    }
}

impl From<StoreError> for ImportError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

type Result<T> = std::result::Result<T, ImportError>;

fn refuse<T>(reason: impl Into<String>) -> Result<T> {
    Err(ImportError::Refused(reason.into()))
}

pub fn missing(file: &str) -> ImportError {
    ImportError::Refused(format!("it has no {}", file.escape_debug()))
}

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
        tokenizer::describe(
            &documents,
            &[&generation, &model],
            config.vocabulary,
            &mut metadata,
        )?;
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
        let pieces = tensors::pieces(&self.config, sources, &rope_factors, precision)?;

        let mut metadata = self.metadata.clone();
        metadata.set(
            "general.file_type",
            precision.unwrap_or(Precision::F16).file_type(),
        );
        let shapes: Vec<_> = pieces.iter().map(|piece| piece.shape.clone()).collect();
        let total = shapes
            .iter()
            .filter_map(|shape| shape.kind.bytes(&shape.dims))
            .sum();
        let file = BufWriter::with_capacity(1 << 20, File::create(output).map_err(at(output))?);
        let mut writer = Writer::new(file, &metadata, &shapes).map_err(at(output))?;
        let (mut done, mut converter) = (0, values::Converter::default());
        for piece in &pieces {
            for row in piece.rows() {
                let Some(row) = converter.convert(row, piece.from, piece.to) else {
                    let (name, kind) = (&piece.shape.name, piece.shape.kind);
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
