//! The tools as the engine sees them when it derives a parser.
//!
//! Its time grows with the cube of a schema's size, it keeps arguments in order, and it takes two
//! names for one if they differ only in signs or in letters beyond ASCII. So it gets only the
//! arguments' types, under names that are put back afterwards.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::peg::Node;
use crate::{Peg, Schema};

/// Stands before and after the number of a name.
const MARK: &str = "berthname";
/// Levels of [`Detail::Members`]. What lies deeper is written as JSON.
const DEEPEST: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Names,
    Arguments,
    /// For a format that has a tag for every member and item of an argument.
    Members,
}

#[derive(Default)]
pub struct Outline {
    /// Each tool's name and parameters.
    pub tools: Vec<(String, Value)>,
    names: Vec<String>,
    /// The hidden names of the arguments that may be a string or null.
    nullable: HashSet<String>,
}

impl Outline {
    pub fn new(tools: &[(String, Schema)], detail: Detail) -> Self {
        let depth = match detail {
            Detail::Names => 0,
            Detail::Arguments => 1,
            Detail::Members => DEEPEST,
        };
        let mut outline = Self::default();
        for (name, schema) in tools {
            let tool = (
                outline.hide(name),
                outline.object(schema, &schema.root, depth),
            );
            outline.tools.push(tool);
        }
        outline
    }

    /// The parser that the engine has saved for these tools, as it should be for the real ones.
    pub fn parser(&self, saved: &str) -> Result<Peg, String> {
        let mut peg = Peg::load(saved)?;
        peg.read_null(|name| self.nullable.contains(name));
        for node in &mut peg.nodes {
            let texts = match node {
                Node::Literal { literal } => std::slice::from_mut(literal),
                Node::Until { delimiters } => delimiters,
                _ => continue,
            };
            texts.iter_mut().for_each(|text| *text = self.reveal(text));
        }
        peg.loosen_arguments();
        Ok(peg)
    }

    /// A text of the engine's, with the real names in it.
    pub fn reveal(&self, text: &str) -> String {
        let name = || {
            let (before, rest) = text.split_once(MARK)?;
            let (number, after) = rest.split_once(MARK)?;
            Some(format!(
                "{before}{}{after}",
                self.names.get(number.parse::<usize>().ok()?)?
            ))
        };
        name().unwrap_or_else(|| text.to_owned())
    }

    fn hide(&mut self, name: &str) -> String {
        self.names.push(name.into());
        format!("{MARK}{}{MARK}", self.names.len() - 1)
    }

    fn object(&mut self, schema: &Schema, node: &Value, depth: usize) -> Value {
        let (mut properties, mut required) = (Map::new(), None);
        for property in schema.properties(node).0.iter().filter(|_| depth > 0) {
            let name = self.hide(property.name);
            // Without a required one, some formats stream nothing of a call until its end.
            required = required.or(property.is_required.then(|| name.clone()));
            let value = self.value(schema, property.node, depth - 1);
            if value["type"]
                .as_array()
                .is_some_and(|kinds| kinds.contains(&"null".into()))
            {
                self.nullable.insert(name.clone());
            }
            properties.insert(name, value);
        }
        json!({ "type": "object", "properties": properties, "required": Vec::from_iter(required) })
    }

    fn value(&mut self, schema: &Schema, node: &Value, depth: usize) -> Value {
        let alternatives = schema.alternatives(node);
        let mut kinds = Vec::from_iter(alternatives.iter().map(|it| it.kind));
        kinds.sort();
        kinds.dedup();
        let mut others = alternatives.iter().filter(|it| it.kind != "null");
        match (others.next(), others.next()) {
            _ if kinds == ["string"] => json!({ "type": "string" }),
            _ if kinds.contains(&"string") => json!({ "type": kinds }),
            (Some(only), None) if depth > 0 && only.is_plain() && only.kind == "object" => {
                self.object(schema, only.node, depth)
            }
            (Some(only), None) if depth > 0 && only.is_plain() && only.kind == "array" => {
                json!({ "type": "array", "items": self.value(schema, only.items(), depth - 1) })
            }
            // The parser takes any JSON for any other type.
            _ => json!({ "type": "null" }),
        }
    }
}
