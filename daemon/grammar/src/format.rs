//! Writes a chat format's PEG as a grammar, with each schema in the place of its value.
//!
//! The grammar leaves look-aheads out, and takes any option of a choice and not only the first that
//! fits. The engine reads its PEGs in the same way.

use std::collections::{HashMap, HashSet};

use llguidance::api::TopLevelGrammar;
use serde_json::Value;

use crate::lark::{EMPTY, Member, Symbol, class, regex};
use crate::peg::{ARGUMENT, Id, Node, Peg};
use crate::schema::{Alternative, Schema};
use crate::values::{BEYOND_FORMAT, Notation, Values, Written};

/// What an answer is held to.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub format: &'a Peg,
    /// By their names.
    pub tools: &'a [(String, Schema)],
    pub answer: Option<&'a Schema>,
    /// Formats let any text come before a required call, with which a model that would rather not
    /// call fills its whole answer.
    pub forbids_text: bool,
}

/// The part of a tool's schema that a part of the format is about.
#[derive(Clone, Copy)]
struct Scope<'a> {
    schema: &'a Schema,
    node: &'a Value,
}

struct Writer<'a> {
    rules: Rules<'a>,
    peg: &'a Peg,
    tools: HashMap<&'a str, &'a Schema>,
    /// Where an argument may be a string, the parser still takes `null` for null and so on.
    types_bare_values: bool,
    /// The nodes in the openings of calls, which may begin as reasoning does.
    in_openings: HashSet<Id>,
    values: Values,
    written: HashMap<(Id, Option<*const Value>), Option<Symbol>>,
}

impl Rules<'_> {
    /// For the whole answer with its opening, or else for its calls alone.
    pub(crate) fn grammar(self, is_whole: bool) -> Result<TopLevelGrammar, String> {
        let mut writer = Writer {
            rules: self,
            peg: self.format,
            tools: self
                .tools
                .iter()
                .map(|(name, schema)| (name.as_str(), schema))
                .collect(),
            types_bare_values: (self.format.nodes.iter())
                .any(|it| matches!(it, Node::Gbnf { grammar, .. } if !grammar.is_empty())),
            in_openings: (self.format.tagged(self.format.root, "tool-open"))
                .flat_map(|id| self.format.below(id))
                .collect(),
            values: Values::default(),
            written: HashMap::new(),
        };
        let starts = match is_whole {
            true => vec![self.format.root],
            false => self.format.triggers().collect(),
        };
        let start = writer
            .choice(&starts, None)?
            .ok_or("no call can keep to the schemas of these tools")?;
        Ok(writer.values.lark.finish(&start))
    }
}

impl<'a> Writer<'a> {
    fn write(&mut self, id: Id, scope: Option<Scope<'a>>) -> Written {
        let key = (id, scope.map(|it| it.node as *const Value));
        if !self.written.contains_key(&key) {
            let symbol = match scope.or_else(|| self.only_tool(id)) {
                Some(scope) => self.in_call(id, scope)?,
                None => self.plain(id, None)?,
            };
            self.written.insert(key, symbol);
        }
        Ok(self.written[&key].clone())
    }

    fn only_tool(&self, id: Id) -> Option<Scope<'a>> {
        let mut names = self
            .peg
            .tagged(id, "tool-name")
            .map(|id| self.peg.first_literal(id));
        let name = names.next()?;
        let schema = self
            .tools
            .get(name?)
            .filter(|_| names.all(|other| other == name))?;
        Some(Scope {
            schema,
            node: &schema.root,
        })
    }

    fn in_call(&mut self, id: Id, scope @ Scope { schema, node }: Scope<'a>) -> Written {
        let peg = self.peg;
        if let Some(choice) = peg.repeated_arguments(id) {
            return self.arguments(id, choice, scope);
        }
        match &peg.nodes[id] {
            Node::Schema { .. } => self.values.value(schema, node, Notation::Json),
            Node::Rule { name, .. } if name == "gemma4-dict" => {
                self.values.value(schema, node, Notation::Gemma)
            }
            Node::Tag { child, tag } if tag == ARGUMENT => {
                let (properties, is_exact) = schema.properties(node);
                if !is_exact {
                    schema.unenforced(BEYOND_FORMAT)?;
                }
                let name = peg.name(id, "tool-arg-name");
                let property = properties.iter().find(|it| Some(it.name) == name);
                let node = property
                    .ok_or("the engine's parser has an argument that no tool has")?
                    .node;
                self.write(*child, Some(Scope { schema, node }))
            }
            Node::Tag { tag, .. } if tag == "tool-arg-value" => {
                let is_python = |id: Id| matches!(&peg.nodes[id], Node::String { delimiter } if delimiter == "'");
                if peg.below(id).any(is_python) {
                    return self.values.value(schema, node, Notation::Python);
                }
                // A string is written bare, by another part of the format.
                let mut others = schema.alternatives(node);
                others.retain(|it| it.kind != "string");
                self.values.any_of(schema, &others, Notation::Json)
            }
            Node::Tag { child, tag } if tag == "tool-arg-array" => {
                let alternatives = schema.alternatives(node);
                let array = alternatives
                    .iter()
                    .find(|it| it.kind == "array")
                    .expect("the outline has it as one");
                let (least, most) = array.counts(["minItems", "maxItems"]);
                let item = self.write(
                    peg.nodes[*child].children()[0],
                    Some(Scope {
                        schema,
                        node: array.items(),
                    }),
                )?;
                Ok(self.repeat(item, least, most))
            }
            _ => self.plain(id, Some(scope)),
        }
    }

    /// For a repetition of `choice` and of what lies between two arguments.
    fn arguments(&mut self, id: Id, choice: Id, scope: Scope<'a>) -> Written {
        let peg = self.peg;
        let steps = peg.steps(&peg.nodes[id].children()[0]);
        let properties = scope.schema.properties(scope.node).0;
        let mut members = Vec::new();
        for &argument in peg.nodes[choice].children() {
            let name = peg.name(argument, "tool-arg-name");
            let is_required = properties
                .iter()
                .any(|it| Some(it.name) == name && it.is_required);
            let steps = Vec::from_iter(
                steps
                    .iter()
                    .map(|&id| if id == choice { argument } else { id }),
            );
            match self.sequence(&steps, Some(scope))? {
                Some(symbol) => members.push(Member {
                    symbol,
                    is_required,
                }),
                None if is_required => return Ok(None),
                None => {}
            }
        }
        Ok(Some(self.values.lark.members(members, None, EMPTY)))
    }

    fn plain(&mut self, id: Id, scope: Option<Scope<'a>>) -> Written {
        let (peg, lark) = (self.peg, &mut self.values.lark);
        let most = |count: i64| u64::try_from(count).ok();
        Ok(Some(match &peg.nodes[id] {
            Node::Epsilon
            | Node::Start
            | Node::End
            | Node::And { .. }
            | Node::Not { .. }
            | Node::Ref { .. } => EMPTY.into(),
            // That is how a format tolerates what it does not want.
            Node::Gbnf { grammar, .. } if grammar.is_empty() => EMPTY.into(),
            Node::Tag { tag, .. } if tag == "content" && self.rules.forbids_text => lark.space(),
            Node::Any => regex("(?s:.)"),
            Node::Space => lark.space(),
            Node::Literal { literal } => lark.literal(literal),
            Node::Until { delimiters } => lark.until(delimiters, !self.in_openings.contains(&id)),
            Node::String { delimiter } => lark.until(&[delimiter.clone(), "\\".into()], true),
            Node::Chars {
                ranges,
                negated,
                min_count,
                max_count,
                ..
            } => {
                let one = regex(&class(ranges.iter().map(|it| (it.start, it.end)), *negated));
                lark.repeat(&one, *min_count, most(*max_count))
            }
            Node::Schema { .. } => {
                let schema = self
                    .rules
                    .answer
                    .ok_or("the engine's parser has a value that no schema is for")?;
                self.values.answer(schema)?
            }
            Node::Sequence { children } => return self.sequence(children, scope),
            Node::Choice { children } => return self.choice(children, scope),
            Node::Repetition {
                child,
                min_count,
                max_count,
            } => {
                let item = self.write(*child, scope)?;
                return Ok(self.repeat(item, *min_count, most(*max_count)));
            }
            Node::Rule { child, .. }
            | Node::Atomic { child }
            | Node::Tag { child, .. }
            | Node::Gbnf { child, .. }
            | Node::Ac { child, .. } => return self.write(*child, scope),
        }))
    }

    fn repeat(&mut self, item: Option<Symbol>, least: u64, most: Option<u64>) -> Option<Symbol> {
        let item = item.or((least == 0).then(|| EMPTY.into()))?;
        most.is_none_or(|most| most >= least)
            .then(|| self.values.lark.repeat(&item, least, most))
    }

    fn choice(&mut self, options: &[Id], scope: Option<Scope<'a>>) -> Written {
        let options: Result<Vec<_>, _> = options.iter().map(|&id| self.write(id, scope)).collect();
        Ok(self.values.lark.choice(options?.into_iter().flatten()))
    }

    fn sequence(&mut self, mut steps: &[Id], scope: Option<Scope<'a>>) -> Written {
        let mut symbols = Vec::new();
        while let [step, rest @ ..] = steps {
            steps = rest;
            if let (Some(scope), [close, rest @ ..]) = (scope, rest)
                && self.peg.nodes[*step].has_tag("tool-arg-string-value")
                && let Some(close) = self.peg.first_literal(*close)
                && let Some(symbol) = self.bare_string(scope, close)?
            {
                symbols.push(Some(symbol));
                steps = rest;
            } else {
                symbols.push(self.write(*step, scope)?);
            }
        }
        let symbols: Option<Vec<_>> = symbols.into_iter().collect();
        Ok(symbols.map(|symbols| self.values.lark.sequence(symbols)))
    }

    fn bare_string(&mut self, Scope { schema, node }: Scope, close: &str) -> Written {
        let alternatives = schema.alternatives(node);
        // These must not be taken for the start of one.
        let words = |it: &Alternative| match (it.kind, it.constant) {
            ("null", _) => vec!["null".into()],
            ("boolean", Some(constant)) => vec![constant.to_string()],
            ("boolean", None) => vec!["true".into(), "false".into()],
            _ => Vec::new(),
        };
        let words: Vec<String> = alternatives
            .iter()
            .filter(|_| self.types_bare_values)
            .flat_map(words)
            .collect();
        self.values
            .bare_string(schema, &alternatives, &words, close)
    }
}
