//! Keeps the keywords that llguidance enforces, and names the others with their place.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{APPLICATORS, DEFINITION, KINDS, Schema};
use crate::strings;

/// Through references too.
const DEEPEST: usize = 128;

/// The keywords that say which values are valid, beside the types that they bear on.
const ASSERTIONS: [(&[&str], &str); 5] = [
    (
        &[],
        "type $ref $dynamicRef allOf anyOf oneOf not if enum const",
    ),
    (
        &["object"],
        "properties required additionalProperties patternProperties propertyNames minProperties \
         maxProperties dependencies dependentRequired dependentSchemas unevaluatedProperties",
    ),
    (
        &["array"],
        "items prefixItems additionalItems minItems maxItems uniqueItems contains unevaluatedItems",
    ),
    (&["string"], "pattern minLength maxLength format"),
    (
        &["number", "integer"],
        "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    ),
];

struct Reader<'v> {
    given: &'v Value,
    schema: Schema,
    /// An object that lists its properties gets no others, or models would make some up. But where
    /// several schemas describe one object, each lists only a part.
    closes_objects: bool,
    depth: usize,
    /// Each reference's name among the definitions.
    names: HashMap<&'v str, String>,
}

impl Schema {
    pub fn of_answer(schema: &Value) -> Result<Self, String> {
        read(schema, true, "the response's schema".into())
    }

    pub fn of_tool(name: &str, parameters: &Value, strict: bool) -> Result<Self, String> {
        let mut schema = parameters.as_object().cloned().unwrap_or_default();
        if !APPLICATORS.iter().any(|key| schema.contains_key(*key)) {
            schema.entry("type").or_insert("object".into());
        }
        read(
            &schema.into(),
            strict,
            format!("the schema of tool {name:?}"),
        )
    }
}

fn read(given: &Value, strict: bool, what: String) -> Result<Schema, String> {
    let mut reader = Reader {
        given,
        schema: Schema {
            root: Value::Null,
            definitions: Map::new(),
            strict,
            what,
        },
        closes_objects: !intersects(given),
        depth: 0,
        names: HashMap::new(),
    };
    let root = reader.node(given, "#")?;
    let schema = Schema {
        root,
        ..reader.schema
    };
    match schema.alternatives(&schema.root).is_empty() {
        true => Err(format!(
            "{} allows no value, or refers to itself before anything else",
            schema.what
        )),
        false => Ok(schema),
    }
}

fn intersects(value: &Value) -> bool {
    let has = |keys: &[&str]| keys.iter().any(|key| value.get(key).is_some());
    match value {
        Value::Array(items) => items.iter().any(intersects),
        Value::Object(node) => {
            value["allOf"].get(1).is_some()
                || (has(&["properties", "required"]) && has(&APPLICATORS[..4]))
                || node.values().any(intersects)
        }
        _ => false,
    }
}

impl<'v> Reader<'v> {
    fn unenforced(&self, keyword: &str, path: &str) -> Result<(), String> {
        self.schema.unenforced(&format!(
            "has `{keyword}` at {path}, which cannot be enforced as it stands there. Leave it out"
        ))
    }

    fn node(&mut self, given: &'v Value, path: &str) -> Result<Value, String> {
        let Some(node) = given.as_object() else {
            if !given.is_boolean() {
                self.unenforced(&format!("{:.20}", given.to_string()), path)?;
            }
            return Ok(json!(*given != false));
        };
        self.depth += 1;
        if self.depth > DEEPEST {
            return Err(format!(
                "{} is nested more than {DEEPEST} deep, references included",
                self.schema.what
            ));
        }
        let group = |key: &str| {
            ASSERTIONS
                .iter()
                .find(|(_, keys)| keys.split(' ').any(|it| it == key))
        };
        let given_kinds = given["type"]
            .as_array()
            .map_or(std::slice::from_ref(&given["type"]), Vec::as_slice);
        let mut kept = Map::new();
        for (key, value) in node
            .iter()
            .filter(|(key, value)| !value.is_null() || *key == "const")
        {
            let Some((kinds, _)) = group(key) else {
                continue;
            };
            let is_given = |kind: &&str| {
                given_kinds
                    .iter()
                    .any(|given| given == kind || given.is_null())
            };
            let repeats_reference = || {
                let target = given["$ref"].as_str().and_then(|it| self.target(it));
                key == "type" && target.is_some_and(|target| target["type"] == *value)
            };
            if (!kinds.is_empty() && !kinds.iter().any(is_given)) || repeats_reference() {
                continue;
            }
            match self.keyword(given, key, value, path)? {
                Some((key, value)) if !kept.contains_key(key) => {
                    drop(kept.insert(key.into(), value))
                }
                _ if asserts_nothing(key, value) => {}
                _ => self.unenforced(key, path)?,
            }
        }
        self.depth -= 1;
        if !APPLICATORS.iter().any(|key| kept.contains_key(*key))
            && let Some(kind) = kept.keys().find_map(|key| group(key)?.0.first())
        {
            kept.entry("type").or_insert(json!(kind));
        }
        Ok(self.completed(kept.into()))
    }

    /// The keyword as llguidance is to read it. `None` if it cannot.
    fn keyword(
        &mut self,
        node: &'v Value,
        key: &'v str,
        value: &'v Value,
        path: &str,
    ) -> Result<Option<(&'v str, Value)>, String> {
        let is_kind = |kind: &Value| KINDS.iter().any(|it| kind == it);
        let mut inner =
            |value, step: &dyn std::fmt::Display| self.node(value, &format!("{path}/{key}{step}"));
        Ok(Some(match (key, value) {
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(items))
                if !items.is_empty() =>
            {
                let items = items
                    .iter()
                    .enumerate()
                    .map(|(index, item)| inner(item, &format_args!("/{index}")));
                let key = match key {
                    "oneOf" => "anyOf",
                    "items" => "prefixItems",
                    same => same,
                };
                (key, items.collect::<Result<_, _>>()?)
            }
            ("properties" | "patternProperties", Value::Object(members)) => {
                let members = members.iter().map(|(name, member)| {
                    Ok((name.clone(), inner(member, &format_args!("/{name}"))?))
                });
                (key, members.collect::<Result<_, String>>()?)
            }
            ("items" | "additionalProperties", _) => (key, inner(value, &"")?),
            ("additionalItems", _) if node["items"].is_array() => ("items", inner(value, &"")?),
            ("$ref", Value::String(reference)) => {
                return Ok(self.reference(reference)?.map(|it| (key, it)));
            }
            ("pattern", Value::String(pattern)) => {
                return Ok(strings::for_whole_string(pattern)
                    .map(|regex| (key, json!(format!("^(?:{regex})$")))));
            }
            (
                "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties"
                | "maxProperties",
                _,
            ) => {
                // No answer is longer, so a larger limit is none.
                let count = value.as_f64().filter(|&count| count >= 0.0);
                return Ok(count.map(|count| (key, json!((count as u64).min(1 << 30)))));
            }
            ("type", Value::Array(kinds)) if kinds.iter().all(is_kind) => (key, value.clone()),
            ("type", kind) if is_kind(kind) => (key, value.clone()),
            ("format", Value::String(name)) if strings::format(name).is_some() => {
                (key, value.clone())
            }
            ("required", Value::Array(names)) if names.iter().all(Value::is_string) => {
                (key, value.clone())
            }
            ("enum", Value::Array(values)) if !values.is_empty() => (key, value.clone()),
            ("const", _)
            | ("minimum" | "maximum" | "multipleOf", Value::Number(_))
            | ("exclusiveMinimum" | "exclusiveMaximum", Value::Number(_) | Value::Bool(_)) => {
                (key, value.clone())
            }
            _ => return Ok(None),
        }))
    }

    fn target(&self, reference: &str) -> Option<&'v Value> {
        self.given.pointer(reference.strip_prefix('#')?)
    }

    fn reference(&mut self, reference: &'v str) -> Result<Option<Value>, String> {
        let Some(target) = self.target(reference) else {
            return Ok(None);
        };
        if !self.names.contains_key(reference) {
            let name = format!("d{}", self.names.len());
            self.names.insert(reference, name.clone());
            let node = self.node(target, reference)?;
            self.schema.definitions.insert(name, node);
        }
        Ok(Some(json!(format!(
            "{DEFINITION}{}",
            self.names[reference]
        ))))
    }

    /// Says what a schema's author means where JSON Schema would allow more.
    fn completed(&self, mut node: Value) -> Value {
        if node.as_object().is_some_and(|node| node.len() == 1)
            && let Some([only]) = node["allOf"].as_array().map(Vec::as_slice)
        {
            return only.clone();
        }
        if let Some(items) = node["prefixItems"].as_array().map(Vec::len)
            && node.get("minItems").or(node.get("maxItems")).is_none()
        {
            node["minItems"] = items.into();
            node["items"] = node.get("items").cloned().unwrap_or(false.into());
        }
        if node.get("patternProperties").is_none() {
            let unlisted = node
                .get("additionalProperties")
                .filter(|it| it.is_object())
                .cloned();
            for name in node["required"]
                .clone()
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
            {
                if node["properties"].get(name).is_none() {
                    node["properties"][name] = unlisted.clone().unwrap_or(true.into());
                }
            }
            if self.closes_objects
                && node.get("properties").is_some()
                && node.get("additionalProperties").is_none()
            {
                node["additionalProperties"] = false.into();
            }
        }
        node
    }
}

fn asserts_nothing(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" => *value == false,
        "propertyNames" => *value == json!({ "type": "string" }),
        "required" => value.is_boolean(),
        "format" | "additionalItems" => true,
        _ => false,
    }
}
