//! Reads a header, in bounded time and memory whatever the bytes.

use std::io::{self, BufRead, BufReader, Read};

use super::value::{ARRAY, BOOL, STRING};
use super::{MAGIC, Metadata, Tensor, TensorType, Value, alignment};

// Real headers reach about 15 MiB, a million array items, a hundred keys and 2,000 tensors.
const MAX_BYTES: u64 = 128 << 20;
const MAX_ITEMS: u64 = 1 << 22;
const MAX_ENTRIES: u64 = 1 << 18;
const MAX_DIMS: u32 = 4;

const TOKENIZER: &str = "tokenizer.";
const TOKENS: &str = "tokenizer.ggml.tokens";

/// Each message goes on from the file's name.
#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    #[error("is empty. Download it again")]
    Empty,
    #[error("is not a GGUF file: it begins with \"{}\". Give the path of a GGUF file, or get one with `ctl pull`", .0.escape_ascii())]
    NotGguf(Vec<u8>),
    #[error(
        "is GGUF of version {0}, and berth reads versions 2 and 3, little-endian. Download a current conversion"
    )]
    Version(u32),
    #[error("is cut off: it ends inside its header, after {0} bytes. Download it again")]
    HeaderCutOff(u64),
    #[error("is cut off: it has {length} bytes, and its tensors need {needed}. Download it again")]
    TensorsCutOff { length: u64, needed: u64 },
    #[error(
        "holds tensor {name:?} in type {id}, which this version of berth does not know. Use another quantisation"
    )]
    UnknownType { name: String, id: u32 },
    #[error("has a damaged header: {0}. Download it again")]
    Damaged(String),
    #[error("cannot be read: {0}")]
    Io(#[from] io::Error),
}

type Result<T> = std::result::Result<T, HeaderError>;

fn damaged<T>(what: impl Into<String>) -> Result<T> {
    Err(HeaderError::Damaged(what.into()))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    /// Without the tokenizer's arrays. They are nearly all of a header, and only the engine uses them.
    pub metadata: Metadata,
    /// How many tokens the tokenizer lists.
    pub vocabulary: Option<u64>,
    pub tensors: Vec<Tensor>,
    /// The header's own size.
    pub bytes: u64,
}

impl Header {
    /// Reads the header of a file of `length` bytes, and checks that every tensor lies within it.
    pub fn read(file: impl Read, length: u64) -> Result<Self> {
        let mut reader = Reader {
            file: BufReader::with_capacity(1 << 16, file),
            length,
            at: 0,
            items: 0,
        };
        reader.preamble()?;
        let (tensor_count, key_count) = (reader.u64()?, reader.u64()?);
        if tensor_count.max(key_count) > MAX_ENTRIES {
            return damaged(format!(
                "it claims {tensor_count} tensors and {key_count} keys"
            ));
        }
        let (mut metadata, mut vocabulary) = (Metadata::default(), None);
        for _ in 0..key_count {
            let (key, id) = (reader.text()?, reader.u32()?);
            if id == ARRAY && key.starts_with(TOKENIZER) {
                let count = reader.skip_array()?;
                vocabulary = (key == TOKENS).then_some(count).or(vocabulary);
            } else {
                metadata.set(key, reader.value(id)?);
            }
        }
        let mut tensors: Vec<_> = (0..tensor_count)
            .map(|_| reader.tensor())
            .collect::<Result<_>>()?;

        let Some(alignment) = alignment(&metadata) else {
            return damaged("its alignment is not a power of two");
        };
        let start = reader.at.next_multiple_of(alignment);
        let mut needed = 0;
        for tensor in &mut tensors {
            tensor.offset = tensor.offset.saturating_add(start);
            needed = tensor.offset.saturating_add(tensor.bytes).max(needed);
        }
        if needed > length {
            return Err(HeaderError::TensorsCutOff { length, needed });
        }
        Ok(Self {
            metadata,
            vocabulary,
            tensors,
            bytes: reader.at,
        })
    }
}

struct Reader<R> {
    file: R,
    length: u64,
    at: u64,
    /// Of all arrays so far.
    items: u64,
}

impl<R: BufRead> Reader<R> {
    fn preamble(&mut self) -> Result<()> {
        let start = self.bytes(self.length.min(MAGIC.len() as u64))?;
        if start.is_empty() {
            return Err(HeaderError::Empty);
        }
        if !MAGIC.starts_with(&start) {
            return Err(HeaderError::NotGguf(start));
        }
        match self.u32()? {
            2 | 3 => Ok(()),
            version => Err(HeaderError::Version(version)),
        }
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        if bytes > MAX_BYTES - self.at {
            return damaged(format!("it would be longer than {} MiB", MAX_BYTES >> 20));
        }
        if bytes > self.length - self.at {
            return Err(HeaderError::HeaderCutOff(self.length));
        }
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.check_room(bytes.len() as u64)?;
        self.at += bytes.len() as u64;
        Ok(self.file.read_exact(bytes)?)
    }

    fn bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        self.check_room(count)?;
        let mut bytes = vec![0; count as usize];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn skip(&mut self, mut bytes: u64) -> Result<()> {
        self.check_room(bytes)?;
        self.at += bytes;
        while bytes > 0 {
            let skipped = bytes.min(self.file.fill_buf()?.len() as u64);
            if skipped == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            self.file.consume(skipped as usize);
            bytes -= skipped;
        }
        Ok(())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The engine accepts text that is not UTF-8.
    fn text(&mut self) -> Result<String> {
        let count = self.u64()?;
        Ok(String::from_utf8_lossy(&self.bytes(count)?).into_owned())
    }

    fn value(&mut self, id: u32) -> Result<Value> {
        match id {
            BOOL => Ok(Value::Bool(self.array()? != [0])),
            STRING => self.text().map(Value::String),
            ARRAY => {
                let (id, count) = self.array_head()?;
                (0..count)
                    .map(|_| self.value(id))
                    .collect::<Result<_>>()
                    .map(Value::Array)
            }
            _ => Value::read_number(id, |bytes| self.fill(bytes))
                .unwrap_or_else(|| damaged(format!("a value has the unknown type {id}"))),
        }
    }

    /// The type of an array's items, and their number.
    fn array_head(&mut self) -> Result<(u32, u64)> {
        let (id, count) = (self.u32()?, self.u64()?);
        self.items = self.items.saturating_add(count);
        if id == ARRAY || self.items > MAX_ITEMS {
            return damaged(format!("it claims an array of {count} items of type {id}"));
        }
        Ok((id, count))
    }

    /// Gives the number of its items.
    fn skip_array(&mut self) -> Result<u64> {
        let (id, count) = self.array_head()?;
        for _ in 0..count {
            match id {
                STRING => self.u64().and_then(|bytes| self.skip(bytes))?,
                _ => drop(self.value(id)?),
            }
        }
        Ok(count)
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let (name, rank) = (self.text()?, self.u32()?);
        if name.len() >= 256 || rank > MAX_DIMS {
            return damaged(format!(
                "a tensor has {rank} dimensions and a name of {} bytes",
                name.len()
            ));
        }
        let dims: Vec<_> = (0..rank).map(|_| self.u64()).collect::<Result<_>>()?;
        let (id, offset) = (self.u32()?, self.u64()?);
        let Some(kind) = TensorType::from_id(id) else {
            return Err(HeaderError::UnknownType { name, id });
        };
        let Some(bytes) = kind.bytes(&dims) else {
            return damaged(format!(
                "tensor {name:?} cannot be {kind} of shape {dims:?}"
            ));
        };
        Ok(Tensor {
            name,
            kind,
            dims,
            shard: 0,
            offset,
            bytes,
        })
    }
}
