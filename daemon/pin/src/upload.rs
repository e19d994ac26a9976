//! Cuts an upload into copies that CUDA accepts.

use std::ops::Range;

use super::Pins;
use crate::{Error, PIECE, granules, pages};

/// Where an upload goes.
pub trait Sink {
    /// Starts to copy `bytes` to `offset` within the target of source number `source`. The bytes
    /// stay valid until `drain` has returned, and lie wholly inside one registration or outside all.
    fn put(&mut self, source: usize, offset: usize, bytes: &[u8]);
    /// Waits for every copy that was started.
    fn drain(&mut self);
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr() as usize..bytes.as_ptr() as usize + bytes.len()
}

impl Pins {
    /// Copies each source in pieces: straight from registered memory, else through staging.
    /// After an error nothing has been copied.
    ///
    /// # Panics
    /// If the setup had no `uploads`, or there is no lease yet.
    pub fn upload(&mut self, sources: &[&[u8]], sink: &mut dyn Sink) -> Result<(), Error> {
        sources
            .iter()
            .try_for_each(|source| pages::read_in(&addresses(source)))
            .map_err(Error::Unreadable)?;
        let (staging, _) = self
            .staging
            .as_mut()
            .expect("a model that uploads has staging");
        for (number, source) in sources.iter().enumerate() {
            let mut offset = 0;
            while offset < source.len() {
                let at = source.as_ptr() as usize + offset;
                let mut end = at + PIECE.min(source.len() - offset);
                let first_registered = granules::overlapping(&self.granules, &(at..end))
                    .find(|&index| self.holds[index].registered)
                    .map(|index| &self.granules[index]);
                let direct = first_registered.is_some_and(|pages| pages.start <= at);
                if let Some(pages) = first_registered {
                    end = end.min(if direct { pages.end } else { pages.start });
                }
                let piece = &source[offset..][..end - at];
                let piece = if direct {
                    piece
                } else {
                    staging.stage(piece, || sink.drain())
                };
                sink.put(number, offset, piece);
                offset += piece.len();
            }
        }
        sink.drain();
        Ok(())
    }
}
