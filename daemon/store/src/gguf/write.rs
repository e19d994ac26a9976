//! Writes a file from start to end, holding no more than its header in memory.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};

use super::format::{MAGIC, alignment};
use super::value::encode_text;
use super::{Metadata, TensorShape};

/// Takes the tensors' bytes, in order and in writes of any size, and adds the padding.
pub struct Writer<W> {
    out: W,
    /// What is still to come of each tensor.
    spans: VecDeque<Span>,
}

struct Span {
    bytes: u64,
    padding: u64,
}

impl<W: Write> Writer<W> {
    /// Writes the header.
    pub fn new(mut out: W, metadata: &Metadata, tensors: &[TensorShape]) -> io::Result<Self> {
        let alignment = alignment(metadata)
            .ok_or_else(|| io::Error::other("the alignment is not a power of two"))?;
        let mut header = MAGIC.to_vec();
        header.extend(3u32.to_le_bytes());
        header.extend((tensors.len() as u64).to_le_bytes());
        header.extend((metadata.0.len() as u64).to_le_bytes());
        for (key, value) in &metadata.0 {
            encode_text(key, &mut header);
            header.extend(value.type_id().to_le_bytes());
            value.encode(&mut header);
        }
        let mut spans = VecDeque::new();
        let mut offset = 0u64;
        for TensorShape { name, kind, dims } in tensors {
            let bytes = kind.bytes(dims).filter(|&bytes| bytes > 0).ok_or_else(|| {
                io::Error::other(format!(
                    "tensor {name:?} cannot be {kind} of shape {dims:?}"
                ))
            })?;
            encode_text(name, &mut header);
            header.extend((dims.len() as u32).to_le_bytes());
            header.extend(dims.iter().flat_map(|dim| dim.to_le_bytes()));
            header.extend((*kind as u32).to_le_bytes());
            header.extend(offset.to_le_bytes());
            let padding = bytes.next_multiple_of(alignment) - bytes;
            offset += bytes + padding;
            spans.push_back(Span { bytes, padding });
        }
        header.resize(header.len().next_multiple_of(alignment as usize), 0);
        out.write_all(&header)?;
        Ok(Self { out, spans })
    }

    /// Fails unless every tensor is whole.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.spans.is_empty() {
            return Err(io::Error::other(format!(
                "{} tensors are not written in full",
                self.spans.len()
            )));
        }
        self.out.flush()?;
        Ok(self.out)
    }
}

impl<W: Write> Write for Writer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(span) = self.spans.front_mut() else {
            return Err(io::Error::other("more bytes than the tensors hold"));
        };
        let count = span.bytes.min(bytes.len() as u64);
        self.out.write_all(&bytes[..count as usize])?;
        span.bytes -= count;
        if span.bytes == 0 {
            io::copy(&mut io::repeat(0).take(span.padding), &mut self.out)?;
            self.spans.pop_front();
        }
        Ok(count as usize)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Writes into an empty file a model whose tensors are all zeros, and take no room on disk.
pub fn write_sparse(file: &File, metadata: &Metadata, tensors: &[TensorShape]) -> io::Result<()> {
    let spans = Writer::new(file, metadata, tensors)?.spans;
    let data: u64 = spans.iter().map(|span| span.bytes + span.padding).sum();
    file.set_len(file.metadata()?.len() + data)
}
