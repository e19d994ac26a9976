//! JSON with parts that are text already. As values, those would take ten times the memory.

use std::fmt::{self, Display, Formatter};
use std::sync::LazyLock;

use serde_json::Value;

/// Begins a string that stands for such a part. No client ever sees it, so none can write it.
static MARK: LazyLock<String> = LazyLock::new(|| format!("{:032x}", rand::random::<u128>()));

/// Stands for `json` when written as [`Json`].
pub fn raw(json: impl Display) -> Value {
    Value::String(format!("{}{json}", *MARK))
}

pub fn raw_list(items: impl Iterator<Item = Value>) -> Value {
    let mut text = format!("{}[", *MARK);
    for (index, item) in items.enumerate() {
        text.extend([if index == 0 { "" } else { "," }, &item.to_string()]);
    }
    Value::String(text + "]")
}

pub struct Json<'v>(pub &'v Value);

impl Display for Json<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let comma = |index| if index == 0 { "" } else { "," };
        match self.0 {
            Value::String(text) if text.starts_with(&*MARK) => out.write_str(&text[MARK.len()..]),
            Value::Array(items) => {
                out.write_str("[")?;
                (0..)
                    .zip(items)
                    .try_for_each(|(index, item)| write!(out, "{}{}", comma(index), Json(item)))?;
                out.write_str("]")
            }
            Value::Object(members) => {
                out.write_str("{")?;
                for (index, (name, member)) in (0..).zip(members) {
                    write!(
                        out,
                        "{}{}:{}",
                        comma(index),
                        Value::from(name.as_str()),
                        Json(member)
                    )?;
                }
                out.write_str("}")
            }
            scalar => scalar.fmt(out),
        }
    }
}
