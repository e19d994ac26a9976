//! Cuts a JSON schema down to what the engine's grammars enforce, and names what that leaves out.
//!
//! The engine passes over any keyword that it does not know, and over known ones in the wrong
//! company. So only what is listed here ever reaches it.

mod bounds;
mod pattern;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use berth_protocol::{RequestError, Tool};
use serde_json::{Value, json};

use self::bounds::{Node, integer, keep_counts, string};

/// Through references too. The engine walks a schema by recursion.
const DEEPEST: usize = 128;
/// The time to build an object's grammar grows with the cube of this.
const MOST_OPTIONAL: usize = 256;
/// Of the ways in which one value may begin, each of which is followed at every token.
const MOST_ALTERNATIVES: usize = 1024;

/// The keywords that say which values are valid, beside the types that they bear on.
const ASSERTIONS: [(&[&str], &str); 5] = [
    (&[], "$ref $dynamicRef allOf anyOf oneOf not if enum const"),
    (
        &["object"],
        "properties required additionalProperties patternProperties propertyNames \
                   minProperties maxProperties dependencies dependentRequired dependentSchemas \
                   unevaluatedProperties",
    ),
    (
        &["array"],
        "items prefixItems minItems maxItems uniqueItems contains unevaluatedItems",
    ),
    (&["string"], "pattern minLength maxLength"),
    (
        &["integer", "number"],
        "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    ),
];

/// For a schema all of which must hold. `tag` differs between the schemas of one grammar.
pub fn enforce(schema: &Value, what: &str, tag: &str) -> Result<Value, RequestError> {
    Lowering::run(schema, tag, true)
        .map_err(|problem| RequestError::Invalid(format!("{what} {problem}")))
}

/// Unless the tool is strict, what cannot be enforced is left to the model, which reads it all.
pub fn of_tool(tool: &Tool, index: usize) -> Result<Value, RequestError> {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    if schema.is_empty() {
        schema.insert("properties".into(), json!({}));
    }
    schema.entry("type").or_insert("object".into());
    Lowering::run(&schema.into(), &format!("tool{index}"), tool.strict).map_err(|problem| {
        RequestError::Invalid(format!("the schema of tool {:?} {problem}", tool.name))
    })
}

/// A schema for the engine, with the number of ways in which its values may begin.
type Lowered = Result<(Value, usize), String>;

struct Lowering<'s> {
    root: &'s Value,
    tag: &'s str,
    strict: bool,
    depth: usize,
    /// For each reference met, its name among `definitions` and its alternatives.
    references: HashMap<String, (String, usize)>,
    definitions: Node,
}

impl<'s> Lowering<'s> {
    fn run(root: &'s Value, tag: &'s str, strict: bool) -> Result<Value, String> {
        let mut lowering = Self {
            root,
            tag,
            strict,
            depth: 0,
            references: HashMap::new(),
            definitions: Node::new(),
        };
        let (mut lowered, _) = lowering.schema(root, "#")?;
        lowered["$defs"] = lowering.definitions.into();
        Ok(lowered)
    }

    fn unenforced(&self, keyword: &str, path: &str) -> Result<(), String> {
        match self.strict {
            true => Err(format!(
                "has `{keyword}` at {path}, which cannot be enforced as it stands there. Leave it out"
            )),
            false => Ok(()),
        }
    }

    fn schema(&mut self, schema: &Value, path: &str) -> Lowered {
        let Some(node) = schema.as_object() else {
            if *schema != true {
                self.unenforced(&schema.to_string(), path)?;
            }
            return Ok((json!({}), 1));
        };
        self.depth += 1;
        if self.depth > DEEPEST {
            return Err(format!(
                "is nested more than {DEEPEST} deep, references included"
            ));
        }
        let (lowered, alternatives) = self.node(node, path)?;
        self.depth -= 1;
        if alternatives > MOST_ALTERNATIVES {
            return Err(format!(
                "has more than {MOST_ALTERNATIVES} alternatives at {path}"
            ));
        }
        Ok((lowered, alternatives))
    }

    fn node(&mut self, node: &Node, path: &str) -> Lowered {
        let list = |keyword| {
            node.get(keyword)
                .and_then(Value::as_array)
                .filter(|list| !list.is_empty())
        };
        let implied = ASSERTIONS[1..].iter().filter(|(_, keywords)| {
            keywords
                .split_whitespace()
                .any(|keyword| node.contains_key(keyword))
        });
        let types: Vec<&str> = match node.get("type") {
            Some(Value::Array(types)) => types.iter().filter_map(Value::as_str).collect(),
            Some(kind) => vec![kind.as_str().unwrap_or("")],
            None => implied
                .filter_map(|(types, _)| types.last().copied())
                .take(1)
                .collect(),
        };
        let is_object = node.contains_key("properties");
        let union = ["anyOf", "oneOf"]
            .into_iter()
            .find_map(|keyword| Some((keyword, list(keyword)?)));

        let (keyword, lowered) = if let Some(Value::String(reference)) = node.get("$ref") {
            ("$ref", self.reference(reference, path)?)
        } else if let Some(value) = node.get("const") {
            ("const", (json!({ "const": value }), 1))
        } else if let Some(values) = list("enum").filter(|values| values.len() <= MOST_ALTERNATIVES)
        {
            ("enum", (json!({ "enum": values }), values.len()))
        } else if let Some((keyword, choices)) = union.filter(|_| !is_object) {
            let choices = choices.iter().enumerate();
            let choices = choices
                .map(|(index, choice)| self.schema(choice, &format!("{path}/{keyword}/{index}")));
            (keyword, any_of(choices)?)
        } else if let Some([only]) = list("allOf").map(Vec::as_slice).filter(|_| !is_object) {
            ("allOf", self.schema(only, &format!("{path}/allOf/0"))?)
        } else if types.is_empty() {
            ("", (json!({}), 1))
        } else {
            return any_of(
                types
                    .iter()
                    .map(|kind| Ok((self.of_type(kind, node, path)?, 1))),
            );
        };
        self.check_rest(node, &[keyword], &types, path)?;
        Ok(lowered)
    }

    fn check_rest(
        &self,
        node: &Node,
        enforced: &[&str],
        types: &[&str],
        path: &str,
    ) -> Result<(), String> {
        let bearing = ASSERTIONS
            .iter()
            .filter(|(on, _)| on.is_empty() || on.iter().any(|kind| types.contains(kind)));
        let asserts_nothing = |keyword, value: &Value| match keyword {
            "uniqueItems" => *value == false,
            "propertyNames" => *value == json!({ "type": "string" }),
            _ => false,
        };
        for keyword in bearing.flat_map(|(_, keywords)| keywords.split_whitespace()) {
            if node.get(keyword).is_some_and(|value| {
                !enforced.contains(&keyword) && !asserts_nothing(keyword, value)
            }) {
                self.unenforced(keyword, path)?;
            }
        }
        Ok(())
    }

    fn reference(&mut self, reference: &str, path: &str) -> Lowered {
        let Some(target) = reference
            .strip_prefix('#')
            .and_then(|pointer| self.root.pointer(pointer))
        else {
            self.unenforced("$ref", path)?;
            return Ok((json!({}), 1));
        };
        if !self.references.contains_key(reference) {
            // The engine takes two definitions of one name for the same, even in two tools.
            let name = format!("{}-{}", self.tag, self.references.len());
            self.references.insert(reference.into(), (name.clone(), 1));
            let (lowered, alternatives) = self.schema(target, reference)?;
            self.references
                .insert(reference.into(), (name.clone(), alternatives));
            self.definitions.insert(name, lowered);
        }
        let (name, alternatives) = &self.references[reference];
        Ok((json!({ "$ref": format!("#/$defs/{name}") }), *alternatives))
    }

    fn of_type(&mut self, kind: &str, node: &Node, path: &str) -> Result<Value, String> {
        let mut kept = Node::new();
        match kind {
            "object" => self.object(node, path, &mut kept)?,
            "array" => self.array(node, path, &mut kept)?,
            "string" => string(node, &mut kept),
            "integer" => integer(node, &mut kept),
            "number" | "boolean" | "null" => {}
            _ => {
                self.unenforced("type", path)?;
                return Ok(json!({}));
            }
        }
        let enforced: Vec<&str> = kept.keys().map(String::as_str).collect();
        self.check_rest(node, &enforced, &[kind], path)?;
        for (least, most) in [
            ("minLength", "maxLength"),
            ("minItems", "maxItems"),
            ("minimum", "maximum"),
        ] {
            if let [Some(least), Some(most)] =
                [least, most].map(|keyword| kept.get(keyword)?.as_f64())
                && least > most
            {
                return Err(format!(
                    "allows no value at {path}: its least is above its most"
                ));
            }
        }
        kept.insert("type".into(), kind.into());
        Ok(kept.into())
    }

    fn object(&mut self, node: &Node, path: &str, kept: &mut Node) -> Result<(), String> {
        let mut properties = Node::new();
        for (name, schema) in node
            .get("properties")
            .and_then(Value::as_object)
            .into_iter()
            .flatten()
        {
            properties.insert(
                name.clone(),
                self.schema(schema, &format!("{path}/properties/{name}"))?.0,
            );
        }
        let additional = match node.get("additionalProperties") {
            Some(Value::Bool(allowed)) => Some(json!(allowed)),
            Some(schema) => Some(
                self.schema(schema, &format!("{path}/additionalProperties"))?
                    .0,
            ),
            None => None,
        };
        let required = node.get("required").and_then(Value::as_array);
        for name in required.into_iter().flatten().filter_map(Value::as_str) {
            let unlisted = additional
                .clone()
                .filter(Value::is_object)
                .unwrap_or(json!({}));
            properties.entry(name).or_insert(unlisted);
        }
        if properties
            .len()
            .saturating_sub(required.map_or(0, Vec::len))
            > MOST_OPTIONAL
        {
            return Err(format!(
                "has more than {MOST_OPTIONAL} optional properties at {path}"
            ));
        }
        // The engine's rule for "any other name" breaks on such names, so the answer gets no other.
        let is_plain = |name: &String| {
            name.bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let additional = additional.map(|schema| {
            if properties.keys().all(is_plain) {
                schema
            } else {
                json!(false)
            }
        });
        if !properties.is_empty() || node.contains_key("properties") {
            kept.insert("properties".into(), properties.into());
        }
        kept.extend(required.map(|names| ("required".into(), json!(names))));
        kept.extend(additional.map(|schema| ("additionalProperties".into(), schema)));
        Ok(())
    }

    fn array(&mut self, node: &Node, path: &str, kept: &mut Node) -> Result<(), String> {
        let tuple = ["prefixItems", "items"]
            .into_iter()
            .find_map(|keyword| Some((keyword, node.get(keyword)?.as_array()?)));
        let Some((keyword, items)) = tuple else {
            if let Some(schema) = node.get("items") {
                kept.insert(
                    "items".into(),
                    self.schema(schema, &format!("{path}/items"))?.0,
                );
            }
            keep_counts(node, ["minItems", "maxItems"], kept);
            return Ok(());
        };
        let count = items.len() as u64;
        let items = items
            .iter()
            .enumerate()
            .map(|(index, item)| Ok(self.schema(item, &format!("{path}/{keyword}/{index}"))?.0));
        let items: Value = items.collect::<Result<_, String>>()?;
        // Exactly these items are written, so what `items` says of further ones holds too.
        kept.extend(["prefixItems", "items"].map(|keyword| (keyword.into(), items.clone())));
        let bound = |keyword| node.get(keyword).and_then(Value::as_u64);
        if bound("minItems").is_none_or(|least| least <= count)
            && bound("maxItems").is_none_or(|most| most >= count)
        {
            kept.extend(["minItems", "maxItems"].map(|keyword| (keyword.into(), json!(count))));
        }
        Ok(())
    }
}

fn any_of(choices: impl Iterator<Item = Lowered>) -> Lowered {
    let (mut choices, alternatives): (Vec<Value>, Vec<usize>) =
        choices.collect::<Result<_, _>>()?;
    let schema = match choices.len() {
        1 => choices.remove(0),
        _ => json!({ "anyOf": choices }),
    };
    Ok((schema, alternatives.into_iter().sum()))
}
