//! The rules for a value that keeps to a schema, in each of the notations of calls.
//!
//! llguidance compiles a whole schema only to JSON with its properties in order. So the objects and
//! arrays of a call are written here, and their other values are llguidance's.

use std::collections::HashMap;

use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use crate::lark::{Lark, Member, Symbol, quoted, regex};
use crate::limits::limits;
use crate::schema::{Alternative, Schema};
use crate::strings;

const JSON_STRING: &str = r#""([^"\\\x00-\x1f\x7f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*""#;
const PYTHON_STRING: &str = r"'([^'\\\x00-\x1f\x7f]|\\['\\/bfnrt]|\\u[0-9a-fA-F]{4})*'";
const UNESCAPED: &str = r"[^'\\\x00-\x1f\x7f]*";
const GEMMA_QUOTE: &str = "<|\"|>";
const GEMMA_KEY: &str = r"[^:}\s][^:}]*:";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Notation {
    Json,
    /// JSON, or Python's quotes and constants.
    Python,
    /// Bare keys, and strings without escapes between two marks.
    Gemma,
}

/// `None` for what nothing matches.
pub type Written = Result<Option<Symbol>, String>;

#[derive(Default)]
pub struct Values {
    pub lark: Lark,
    written: HashMap<(*const Value, Notation), Option<Symbol>>,
}

impl Values {
    /// An answer keeps the order of its schema's properties, on which clients rely.
    pub fn answer(&mut self, schema: &Schema) -> Result<Symbol, String> {
        let options = json!({ "whitespace_pattern": r" |\n{1,2}[ \t]{0,20}" });
        self.compiled(schema.standalone(&schema.root), options)
            .or_else(|cause| {
                schema
                    .unenforced(&format!("cannot be enforced: {cause}"))
                    .and(Err(cause))
            })
    }

    pub fn value(&mut self, schema: &Schema, node: &Value, notation: Notation) -> Written {
        let key = (node as *const Value, notation);
        if let Some(symbol) = self.written.get(&key) {
            return Ok(symbol.clone());
        }
        let alternatives = schema.alternatives(node);
        // Only a value with others in it can lead back to itself.
        let nests = alternatives
            .iter()
            .any(|it| matches!(it.kind, "object" | "array"));
        let name = nests.then(|| self.lark.declare());
        self.written.insert(key, name.clone());
        let symbol = self.any_of(schema, &alternatives, notation)?;
        if let Some(name) = &name {
            let body = symbol
                .as_ref()
                .ok_or("a tool's schema has an object or an array that no value fits")?;
            self.lark.define(name, body);
        }
        let symbol = name.or(symbol);
        self.written.insert(key, symbol.clone());
        Ok(symbol)
    }

    pub fn any_of(
        &mut self,
        schema: &Schema,
        alternatives: &[Alternative],
        notation: Notation,
    ) -> Written {
        let (mut options, mut words) = (Vec::new(), Vec::new());
        if notation == Notation::Gemma && alternatives.iter().any(|it| it.kind == "string") {
            let quote = self.lark.literal(GEMMA_QUOTE);
            let rest = self
                .bare_string(schema, alternatives, &[], GEMMA_QUOTE)?
                .unwrap_or_else(|| {
                    let text = self.lark.until(&[GEMMA_QUOTE.into()], true);
                    self.lark.sequence([text, quote.clone()])
                });
            options.push(self.lark.sequence([quote, rest]));
        }
        for it in alternatives {
            match (it.kind, it.constant) {
                ("string", _) if notation == Notation::Gemma => {}
                ("null", _) => words.extend(spellings(&Value::Null, notation)),
                ("string" | "number" | "integer" | "boolean", Some(constant)) => {
                    words.extend(spellings(constant, notation))
                }
                ("boolean", _) if it.is_plain() => words.extend(
                    [true, false]
                        .iter()
                        .flat_map(|&it| spellings(&it.into(), notation)),
                ),
                ("object" | "array", _) if it.is_plain() || notation == Notation::Gemma => {
                    if !it.is_plain() {
                        schema.unenforced(BEYOND_FORMAT)?;
                    }
                    options.extend(match it.kind {
                        "object" => self.object(schema, it, notation)?,
                        _ => self.array(schema, it, notation)?,
                    });
                }
                _ => options.push(self.delegated(schema, it)?),
            }
            if notation == Notation::Python && it.kind == "string" && it.is_plain() {
                let body = match string_terminal(it) {
                    Some(text) => format!(r#""'" ({text} & {}) "'""#, regex(UNESCAPED)),
                    None => regex(PYTHON_STRING),
                };
                options.push(self.lark.terminal(body));
            }
        }
        if !words.is_empty() {
            options.push(self.lark.terminal(words.join(" | ")));
        }
        Ok(self.lark.choice(options))
    }

    /// A string without quotes or escapes, or one of `words`, and the text that closes it. One
    /// terminal holds both, so that the string cannot swallow the other. `None` for any string.
    pub fn bare_string(
        &mut self,
        schema: &Schema,
        alternatives: &[Alternative],
        words: &[String],
        close: &str,
    ) -> Written {
        let mut options = Vec::from_iter(words.iter().map(|word| quoted(word)));
        for string in alternatives.iter().filter(|it| it.kind == "string") {
            if string.constant.is_none() && !string.is_plain() {
                schema.unenforced(BEYOND_FORMAT)?;
            }
            match string_terminal(string) {
                Some(terminal) => options.push(terminal),
                None => return Ok(None),
            }
        }
        let has_close = regex(&format!(
            "(?s:.*){}(?s:.*)",
            regex_syntax::escape(close.trim())
        ));
        let body = format!(
            "(({}) & ~{has_close}) {}",
            options.join(" | "),
            quoted(close)
        );
        Ok(Some(self.lark.terminal(body)))
    }

    fn object(&mut self, schema: &Schema, object: &Alternative, notation: Notation) -> Written {
        let space = self.lark.space();
        let (any_key, colon) = match notation {
            Notation::Gemma => (GEMMA_KEY, space.clone()),
            _ => (JSON_STRING, self.lark.sequence([&space, "\":\"", &space])),
        };
        let (mut members, mut keys) = (Vec::new(), Vec::new());
        for property in object.properties() {
            let key = match notation {
                Notation::Gemma => quoted(&format!("{}:", property.name)),
                _ => spellings(&property.name.into(), notation).join(" | "),
            };
            match self.value(schema, property.node, notation)? {
                Some(value) => {
                    let key = self.lark.terminal(key.clone());
                    let symbol = self.lark.sequence([&key, &colon, &value]);
                    members.push(Member {
                        symbol,
                        is_required: property.is_required,
                    });
                }
                None if property.is_required => return Ok(None),
                None => {}
            }
            keys.push(key);
        }
        let other = self.value(schema, object.others(), notation)?.map(|value| {
            let mut key = regex(any_key);
            if notation == Notation::Python {
                key = format!("({key} | {})", regex(PYTHON_STRING));
            }
            if !keys.is_empty() {
                key += &format!(" & ~({})", keys.join(" | "));
            }
            let key = self.lark.terminal(key);
            self.lark.sequence([key, colon, value])
        });
        let comma = self.lark.sequence(["\",\"", &space]);
        let members = self.lark.members(members, other, &comma);
        Ok(Some(
            self.lark
                .sequence(["\"{\"", &space, &members, &space, "\"}\""]),
        ))
    }

    fn array(&mut self, schema: &Schema, array: &Alternative, notation: Notation) -> Written {
        let (least, most) = array.counts(["minItems", "maxItems"]);
        let space = self.lark.space();
        let item = self.value(schema, array.items(), notation)?;
        let items = match item.filter(|_| most.is_none_or(|most| most >= least.max(1))) {
            Some(item) => {
                let another = self.lark.sequence(["\",\"", &space, &item]);
                let others =
                    self.lark
                        .repeat(&another, least.saturating_sub(1), most.map(|it| it - 1));
                let items = self.lark.sequence([&item, &others, &space]);
                self.lark.repeat(&items, least.min(1), Some(1))
            }
            None if least > 0 => return Ok(None),
            None => self.lark.sequence([""; 0]),
        };
        Ok(Some(self.lark.sequence(["\"[\"", &space, &items, "\"]\""])))
    }

    /// Leaves a value to llguidance.
    fn delegated(&mut self, schema: &Schema, it: &Alternative) -> Result<Symbol, String> {
        let mut node = match it.constant {
            Some(constant) => json!({ "const": constant }),
            None => schema.standalone(it.node),
        };
        if !it.is_combined() {
            node["type"] = it.kind.into();
        }
        // Its own white space would get in the way of the format's around it.
        let options = json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
        self.compiled(node, options.clone()).or_else(|cause| {
            schema.unenforced(&format!("cannot be enforced: {cause}"))?;
            self.compiled(json!({ "type": it.kind }), options)
        })
    }

    fn compiled(&mut self, mut schema: Value, mut options: Value) -> Result<Symbol, String> {
        options["json_allow_general_unicode_escapes"] = true.into();
        schema["x-guidance"] = options;
        self.lark.json(schema, |schema| {
            let alone = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema.clone()));
            alone
                .validate(None, limits())
                .into_error()
                .map_or(Ok(()), |cause| Err(format!("{cause:.300}")))
        })
    }
}

pub const BEYOND_FORMAT: &str = "combines schemas or counts properties, which cannot be enforced in this model's \
                                 format of calls. Simplify it, or leave out `strict`";

/// The body of a terminal for a bare string. `None` where any string will do.
fn string_terminal(string: &Alternative) -> Option<String> {
    if let Some(constant) = string.constant {
        return constant.as_str().map(quoted);
    }
    let text = |keyword| string.node[keyword].as_str();
    let pattern = text("pattern").map(|anchored| anchored[1..anchored.len() - 1].to_owned());
    let format = text("format")
        .and_then(strings::format)
        .map(|it| regex_to_lark(&it, "dw"));
    let length = match string.counts(["minLength", "maxLength"]) {
        (0, None) => None,
        (least, None) => Some(format!("(?s:.{{{least},}})")),
        (least, Some(most)) => Some(format!("(?s:.{{{least},{}}})", most.max(least))),
    };
    let all: Vec<_> = [pattern, format, length]
        .iter()
        .flatten()
        .map(|it| regex(it))
        .collect();
    (!all.is_empty()).then(|| format!("({})", all.join(" & ")))
}

/// The ways to write a scalar, each quoted for Lark.
fn spellings(value: &Value, notation: Notation) -> Vec<String> {
    let python = match value {
        _ if notation != Notation::Python => None,
        Value::Null => Some("None".into()),
        Value::Bool(true) => Some("True".into()),
        Value::Bool(false) => Some("False".into()),
        Value::String(text) if !text.contains(|it: char| it.is_control() || "'\\".contains(it)) => {
            Some(format!("'{text}'"))
        }
        _ => None,
    };
    [value.to_string()]
        .into_iter()
        .chain(python)
        .map(|it| quoted(&it))
        .collect()
}
