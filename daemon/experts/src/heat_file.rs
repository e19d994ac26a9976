//! Heat on disk, so that a restart begins warm.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use berth_versioned::{self as versioned, Unreadable};
use serde::{Deserialize, Serialize};

use crate::heat::Heat;

const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// By the model's own layer numbers, since another plan gives the executor other layers.
    layers: BTreeMap<u32, StoredLayer>,
}

#[derive(Debug, Serialize, Deserialize)]
struct StoredLayer {
    tokens: f32,
    /// Uses a token, for each expert.
    rates: Vec<f32>,
}

#[derive(Debug)]
pub(crate) struct HeatFile {
    /// `None` for a file of a later release, which is left as it is.
    path: Option<PathBuf>,
    /// The model's number for each of the executor's layers.
    numbers: Vec<u32>,
    stored: Stored,
}

impl HeatFile {
    /// A file that cannot be used costs only the warm start.
    pub(crate) fn open(path: &Path, numbers: Vec<u32>, experts: usize) -> (Self, Heat) {
        let mut heat = Heat::new(numbers.len(), experts);
        let mut file = Self {
            path: Some(path.to_owned()),
            numbers,
            stored: Stored {
                version: VERSION,
                layers: BTreeMap::new(),
            },
        };
        match file.read(path, experts) {
            Ok(Some(stored)) => file.stored = stored,
            Ok(None) => {}
            Err(error) => tracing::warn!("starting without the expert heat in {path:?}: {error}"),
        }
        for (index, number) in file.numbers.iter().enumerate() {
            if let Some(layer) = file.stored.layers.get(number) {
                heat.restore(index, &layer.rates, layer.tokens);
            }
        }
        (file, heat)
    }

    fn read(&mut self, path: &Path, experts: usize) -> io::Result<Option<Stored>> {
        let stored: Option<Stored> = versioned::read(path, VERSION).map_err(|error| {
            self.path.take_if(|_| matches!(error, Unreadable::Newer(_)));
            io::Error::other(error)
        })?;
        let sane = |layer: &StoredLayer| {
            layer.rates.len() == experts
                && layer
                    .rates
                    .iter()
                    .chain([&layer.tokens])
                    .all(|value| (0.0..1e6).contains(value))
        };
        if stored.iter().flat_map(|it| it.layers.values()).all(sane) {
            Ok(stored)
        } else {
            Err(io::Error::other("its figures do not fit the model"))
        }
    }

    /// Replaces the file whole, or not at all.
    pub(crate) fn save(&mut self, heat: &Heat) -> io::Result<()> {
        let Some((path, folder)) = self
            .path
            .as_deref()
            .and_then(|path| Some((path, path.parent()?)))
        else {
            return Ok(());
        };
        for (index, &number) in self.numbers.iter().enumerate() {
            let (rates, tokens) = heat.lasting(index);
            self.stored.layers.insert(
                number,
                StoredLayer {
                    tokens,
                    rates: rates.to_vec(),
                },
            );
        }
        std::fs::create_dir_all(folder)?;
        versioned::write(path, folder, &self.stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"{"version":1,"layers":{"3":{"tokens":10.0,"rates":[0.25,0.75]},"4":{"tokens":10.0,"rates":[1.0,0.0]}}}"#;

    fn file_holding(text: &str) -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.json");
        std::fs::write(&path, text).unwrap();
        (folder, path)
    }

    #[test]
    fn format_1_opens_and_a_save_keeps_the_layers_of_other_plans() {
        let (_folder, path) = file_holding(FORMAT_1);
        let (mut file, mut heat) = HeatFile::open(&path, vec![4, 5], 2);
        assert_eq!(heat.scores(), [1.0, 0.0, 0.0, 0.0]);
        heat.record(1, &[1], 1);
        file.save(&heat).unwrap();
        assert_eq!(
            HeatFile::open(&path, vec![3, 4, 5], 2).1.scores(),
            [0.25, 0.75, 1.0, 0.0, 0.0, 1.0]
        );
    }

    #[test]
    fn a_damaged_file_gives_a_cold_start_and_is_replaced() {
        for text in [
            "",
            "\0\0\0",
            &FORMAT_1[..40],
            &FORMAT_1.replace("0.75", "-1"),
            &FORMAT_1.replace(",0.75", ""),
        ] {
            let (_folder, path) = file_holding(text);
            let (mut file, mut heat) = HeatFile::open(&path, vec![3], 2);
            assert_eq!(heat.scores(), [0.0, 0.0], "{text:?}");
            heat.record(0, &[0], 1);
            file.save(&heat).unwrap();
            assert_eq!(HeatFile::open(&path, vec![3], 2).1.scores(), [1.0, 0.0]);
        }
    }

    #[test]
    fn a_later_format_is_left_alone() {
        let later = r#"{"version":2,"other":[]}"#;
        let (_folder, path) = file_holding(later);
        let (mut file, heat) = HeatFile::open(&path, vec![3], 2);
        file.save(&heat).unwrap();
        assert_eq!(std::fs::read_to_string(path).unwrap(), later);
    }
}
