//! A client's JSON schema, with only the keywords that are enforced.

mod read;

use std::collections::HashSet;

use serde_json::{Map, Value, json};

const KINDS: [&str; 7] = [
    "object", "array", "string", "number", "boolean", "null", "integer",
];
const APPLICATORS: [&str; 6] = ["$ref", "anyOf", "oneOf", "allOf", "const", "enum"];
const DEFINITION: &str = "#/$defs/";
static ANYTHING: Value = Value::Bool(true);

#[derive(Debug)]
pub struct Schema {
    pub(crate) root: Value,
    definitions: Map<String, Value>,
    /// What cannot be enforced is refused, and not left to the model.
    strict: bool,
    /// Names it in an error.
    what: String,
}

/// One of the types that a value may have.
pub(crate) struct Alternative<'s> {
    pub kind: &'s str,
    pub node: &'s Value,
    /// The only value, where it is one of an `enum`.
    pub constant: Option<&'s Value>,
}

pub(crate) struct Property<'s> {
    pub name: &'s str,
    pub node: &'s Value,
    pub is_required: bool,
}

impl Schema {
    /// Fails if the schema is strict. Otherwise the model, which has read it, is left to keep to it.
    pub(crate) fn unenforced(&self, problem: &str) -> Result<(), String> {
        match self.strict {
            true => Err(format!("{} {problem}", self.what)),
            false => Ok(()),
        }
    }

    /// A part of it as a schema of its own.
    pub(crate) fn standalone(&self, node: &Value) -> Value {
        let mut schema = match node {
            Value::Object(_) => node.clone(),
            other => json!({ "allOf": [other] }),
        };
        if node.to_string().contains(DEFINITION) {
            schema["$defs"] = self.definitions.clone().into();
        }
        schema
    }

    /// Looks through references, unions, lists of types and enums.
    pub(crate) fn alternatives<'s>(&'s self, node: &'s Value) -> Vec<Alternative<'s>> {
        let mut found = Vec::new();
        self.gather(node, &mut HashSet::new(), &mut found);
        found
    }

    fn gather<'s>(
        &'s self,
        node: &'s Value,
        seen: &mut HashSet<*const Value>,
        found: &mut Vec<Alternative<'s>>,
    ) {
        if *node == false || !seen.insert(node) {
            return;
        }
        let keys = node.as_object().map_or(0, Map::len);
        let parts = self.parts(node);
        if keys == 1 && !parts.is_empty() && node.get("allOf").is_none() {
            return parts
                .into_iter()
                .for_each(|part| self.gather(part, seen, found));
        }
        let constants = match (node.get("const"), &node["enum"]) {
            (Some(only), _) => Some(std::slice::from_ref(only)),
            (_, values) => values.as_array().map(Vec::as_slice),
        };
        let mut kinds: Vec<&str> = match &node["type"] {
            Value::String(kind) => vec![kind],
            Value::Array(kinds) => kinds.iter().filter_map(Value::as_str).collect(),
            _ if parts.is_empty() => KINDS[..6].into(),
            _ => {
                let mut inner = Vec::new();
                parts
                    .into_iter()
                    .for_each(|part| self.gather(part, &mut seen.clone(), &mut inner));
                inner.iter().map(|it| it.kind).collect()
            }
        };
        kinds.dedup();
        match constants.filter(|_| keys == 1 + usize::from(node.get("type").is_some())) {
            Some(constants) => found.extend(constants.iter().filter_map(|constant| {
                let kind = kinds.iter().find(|kind| is_of(constant, kind))?;
                Some(Alternative {
                    kind,
                    node,
                    constant: Some(constant),
                })
            })),
            None => found.extend(kinds.into_iter().map(|kind| Alternative {
                kind,
                node,
                constant: None,
            })),
        }
    }

    /// The schemas that it is made of.
    fn parts<'s>(&'s self, node: &'s Value) -> Vec<&'s Value> {
        let name = node["$ref"]
            .as_str()
            .and_then(|it| it.strip_prefix(DEFINITION));
        let lists = ["anyOf", "allOf"]
            .into_iter()
            .filter_map(|key| node[key].as_array());
        lists
            .flatten()
            .chain(name.map(|name| &self.definitions[name]))
            .collect()
    }

    /// The properties that an object may have, and whether the schema says no more than that.
    pub(crate) fn properties<'s>(&'s self, node: &'s Value) -> (Vec<Property<'s>>, bool) {
        let mut objects = self.alternatives(node);
        objects.retain(|it| it.kind == "object");
        if let [only] = &objects[..]
            && only.is_plain()
        {
            return (only.properties(), true);
        }
        let (mut stack, mut seen, mut names) = (vec![node], HashSet::new(), HashSet::new());
        let mut all = Vec::new();
        while let Some(part) = stack.pop() {
            if seen.insert(part as *const Value) {
                all.extend(
                    listed_properties(part)
                        .into_iter()
                        .filter(|it| names.insert(it.name))
                        .map(|it| Property {
                            is_required: it.is_required && std::ptr::eq(part, node),
                            ..it
                        }),
                );
                stack.extend(self.parts(part));
            }
        }
        (all, false)
    }
}

impl<'s> Alternative<'s> {
    /// Whether its type's own simple keywords are all that it has.
    pub fn is_plain(&self) -> bool {
        let others: &[&str] = match self.kind {
            "object" => &["patternProperties", "minProperties", "maxProperties"],
            "array" => &["prefixItems"],
            _ => &[],
        };
        !self.is_combined() && !others.iter().any(|key| self.node.get(key).is_some())
    }

    pub fn is_combined(&self) -> bool {
        APPLICATORS.iter().any(|key| self.node.get(key).is_some())
    }

    pub fn properties(&self) -> Vec<Property<'s>> {
        listed_properties(self.node)
    }

    /// For the values of an object's other properties.
    pub fn others(&self) -> &'s Value {
        self.node.get("additionalProperties").unwrap_or(&ANYTHING)
    }

    pub fn items(&self) -> &'s Value {
        self.node.get("items").unwrap_or(&ANYTHING)
    }

    /// The least and the most that these two keywords allow.
    pub fn counts(&self, keywords: [&str; 2]) -> (u64, Option<u64>) {
        let [least, most] = keywords.map(|key| self.node[key].as_u64());
        (least.unwrap_or(0), most)
    }
}

fn listed_properties(node: &Value) -> Vec<Property<'_>> {
    let required = node["required"].as_array().into_iter().flatten();
    let required: HashSet<_> = required.filter_map(Value::as_str).collect();
    let listed = node["properties"].as_object().into_iter().flatten();
    listed
        .map(|(name, node)| Property {
            name,
            node,
            is_required: required.contains(name.as_str()),
        })
        .collect()
}

fn is_of(value: &Value, kind: &str) -> bool {
    match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => {
            kind == "number"
                || (kind == "integer" && number.as_f64().is_some_and(|it| it.fract() == 0.0))
        }
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    }
}
