//! Metadata values.

use std::collections::BTreeMap;

pub(super) const BOOL: u32 = 7;
pub(super) const STRING: u32 = 8;
pub(super) const ARRAY: u32 = 9;

macro_rules! values {
    ($($variant:ident($number:ty) = $id:literal,)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $($variant($number),)*
            Bool(bool),
            String(String),
            /// Of one type, and never of arrays.
            Array(Vec<Value>),
        }

        impl Value {
            pub(super) fn type_id(&self) -> u32 {
                match self {
                    $(Self::$variant(_) => $id,)*
                    Self::Bool(_) => BOOL,
                    Self::String(_) => STRING,
                    Self::Array(_) => ARRAY,
                }
            }

            /// `None` if the id is not a number's.
            pub(super) fn read_number<E>(
                id: u32,
                fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
            ) -> Option<Result<Self, E>> {
                match id {
                    $($id => {
                        let mut bytes = [0; size_of::<$number>()];
                        Some(fill(&mut bytes).map(|()| Self::$variant(<$number>::from_le_bytes(bytes))))
                    })*
                    _ => None,
                }
            }

            /// Appends the value, without its type.
            pub(super) fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(number) => out.extend(number.to_le_bytes()),)*
                    Self::Bool(flag) => out.push(u8::from(*flag)),
                    Self::String(text) => encode_text(text, out),
                    Self::Array(items) => {
                        out.extend(items.first().map_or(STRING, Self::type_id).to_le_bytes());
                        out.extend((items.len() as u64).to_le_bytes());
                        items.iter().for_each(|item| item.encode(out));
                    }
                }
            }
        }

        $(impl From<$number> for Value {
            fn from(number: $number) -> Self {
                Self::$variant(number)
            }
        })*
    };
}

values! {
    U8(u8) = 0,
    I8(i8) = 1,
    U16(u16) = 2,
    I16(i16) = 3,
    U32(u32) = 4,
    I32(i32) = 5,
    F32(f32) = 6,
    U64(u64) = 10,
    I64(i64) = 11,
    F64(f64) = 12,
}

pub(super) fn encode_text(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

impl Value {
    /// An integer of any width, unless it is negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::U8(number) => Some(number.into()),
            Self::U16(number) => Some(number.into()),
            Self::U32(number) => Some(number.into()),
            Self::U64(number) => Some(number),
            Self::I8(number) => number.try_into().ok(),
            Self::I16(number) => number.try_into().ok(),
            Self::I32(number) => number.try_into().ok(),
            Self::I64(number) => number.try_into().ok(),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::Array(items.into_iter().map(Into::into).collect())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(pub(super) BTreeMap<String, Value>);

impl Metadata {
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    pub fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    pub fn u64(&self, key: &str) -> Option<u64> {
        self.get(key)?.as_u64()
    }

    pub fn str(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str()
    }

    pub fn architecture(&self) -> Option<&str> {
        self.str("general.architecture")
    }

    /// A key under the architecture's name, such as `block_count` for `llama.block_count`.
    pub fn of_architecture(&self, key: &str) -> Option<&Value> {
        self.get(&format!("{}.{key}", self.architecture()?))
    }
}
