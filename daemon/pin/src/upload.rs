//! Cuts an upload into copies that CUDA accepts.

use std::ops::Range;

use crate::{Error, MAX_COPY, Pins, chunks, pages};

/// Where an upload goes.
pub trait UploadSink {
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
    /// [`Self::start_upload`], and a wait for its end.
    pub fn upload(&mut self, sources: &[&[u8]], sink: &mut dyn UploadSink) -> Result<(), Error> {
        self.start_upload(sources, sink).map(|()| sink.drain())
    }

    /// Copies each source a little at a time: straight from registered memory, else through staging.
    /// After an error nothing has been copied. Until the sink has drained, the pins may be used
    /// only for more uploads that it would wait for.
    ///
    /// # Panics
    /// If the setup had no `uploads`, or there is no lease yet.
    pub fn start_upload(
        &mut self,
        sources: &[&[u8]],
        sink: &mut dyn UploadSink,
    ) -> Result<(), Error> {
        // Asking the kernel takes as long as a card takes for the copy.
        let ranges = sources.iter().map(|source| addresses(source));
        (ranges.filter(|bytes| !self.holds(bytes)))
            .try_for_each(|bytes| pages::read_in(&bytes))
            .map_err(Error::Unreadable)?;
        let (staging, _) = self
            .staging
            .as_mut()
            .expect("a model that uploads has staging");
        for (number, source) in sources.iter().enumerate() {
            let mut offset = 0;
            while offset < source.len() {
                let at = source.as_ptr() as usize + offset;
                let mut end = at + MAX_COPY.min(source.len() - offset);
                let first_registered = chunks::overlapping(&self.chunks, &(at..end))
                    .find(|&index| self.states[index].registered)
                    .map(|index| &self.chunks[index]);
                let direct = first_registered.is_some_and(|pages| pages.start <= at);
                if let Some(pages) = first_registered {
                    end = end.min(if direct { pages.end } else { pages.start });
                }
                let bytes = &source[offset..][..end - at];
                let bytes = match direct {
                    true => bytes,
                    false => staging.stage(bytes, || sink.drain()),
                };
                sink.put(number, offset, bytes);
                offset += bytes.len();
            }
        }
        Ok(())
    }

    /// Whether all of these bytes are pinned.
    fn holds(&self, bytes: &Range<usize>) -> bool {
        let pinned = chunks::overlapping(&self.chunks, bytes)
            .filter(|&index| self.states[index].is_pinned())
            .map(|index| &self.chunks[index]);
        let shared = pinned.map(|pages| pages.end.min(bytes.end) - pages.start.max(bytes.start));
        shared.sum::<usize>() == bytes.len()
    }
}
