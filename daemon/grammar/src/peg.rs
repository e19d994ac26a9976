//! The engine's parser of a chat format, in the JSON in which the engine saves and loads it.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

/// An index into a [`Peg`]'s nodes.
pub(crate) type Id = usize;

pub(crate) const ARGUMENT: &str = "tool-arg";

#[derive(Debug, Serialize, Deserialize)]
pub struct Peg {
    #[serde(rename = "parsers")]
    pub(crate) nodes: Vec<Node>,
    rules: BTreeMap<String, Id>,
    pub(crate) root: Id,
}

/// A `max_count` of -1 is no limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(crate) enum Node {
    Epsilon,
    Start,
    End,
    Any,
    Space,
    Literal {
        literal: String,
    },
    Sequence {
        children: Vec<Id>,
    },
    Choice {
        children: Vec<Id>,
    },
    Repetition {
        child: Id,
        min_count: u64,
        max_count: i64,
    },
    /// Looks ahead, as `Not` does.
    And {
        child: Id,
    },
    Not {
        child: Id,
    },
    Chars {
        pattern: String,
        ranges: Vec<CharRange>,
        negated: bool,
        min_count: u64,
        max_count: i64,
    },
    /// What lies between two quotes.
    String {
        delimiter: String,
    },
    Until {
        delimiters: Vec<String>,
    },
    /// A JSON value. The schema itself is not saved.
    Schema {
        child: Id,
        name: String,
        raw: bool,
    },
    /// A lazy grammar begins at a `trigger`.
    Rule {
        name: String,
        child: Id,
        trigger: bool,
    },
    /// None is left in reach of the root.
    Ref {
        name: String,
    },
    Atomic {
        child: Id,
    },
    Tag {
        child: Id,
        tag: String,
    },
    Gbnf {
        child: Id,
        grammar: String,
    },
    Ac {
        child: Id,
        delimiters: Vec<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CharRange {
    pub start: u32,
    pub end: u32,
}

impl Node {
    pub fn children(&self) -> &[Id] {
        match self {
            Self::Sequence { children } | Self::Choice { children } => children,
            Self::Repetition { child, .. }
            | Self::And { child }
            | Self::Not { child }
            | Self::Schema { child, .. }
            | Self::Rule { child, .. }
            | Self::Atomic { child }
            | Self::Tag { child, .. }
            | Self::Gbnf { child, .. }
            | Self::Ac { child, .. } => std::slice::from_ref(child),
            _ => &[],
        }
    }

    pub fn children_mut(&mut self) -> &mut [Id] {
        match self {
            Self::Sequence { children } | Self::Choice { children } => children,
            Self::Repetition { child, .. }
            | Self::And { child }
            | Self::Not { child }
            | Self::Schema { child, .. }
            | Self::Rule { child, .. }
            | Self::Atomic { child }
            | Self::Tag { child, .. }
            | Self::Gbnf { child, .. }
            | Self::Ac { child, .. } => std::slice::from_mut(child),
            _ => &mut [],
        }
    }

    pub fn has_tag(&self, wanted: &str) -> bool {
        matches!(self, Self::Tag { tag, .. } if tag == wanted)
    }
}

impl Peg {
    pub fn load(saved: &str) -> Result<Self, String> {
        serde_json::from_str(saved)
            .map_err(|error| format!("the engine's parser is of an unknown form: {error}"))
    }

    pub fn save(&self) -> String {
        serde_json::to_string(self).expect("every key is a string")
    }

    /// Whether the format has a way to call a tool.
    pub fn has_calls(&self) -> bool {
        self.triggers().next().is_some()
    }

    /// Whether a call's arguments are one value, and not each in a tag that the engine must know.
    pub fn takes_arguments_whole(&self) -> bool {
        let lists = self.tagged(self.root, "tool-args");
        let mut parts = lists.flat_map(|list| self.below(list));
        parts.any(|id| matches!(self.nodes[id], Node::Schema { .. } | Node::Rule { .. }))
    }

    pub(crate) fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// The node and all that it leads to, each once, in the order of the text.
    pub(crate) fn below(&self, id: Id) -> impl Iterator<Item = Id> {
        let (mut stack, mut seen) = (vec![id], HashSet::new());
        std::iter::from_fn(move || {
            let id = std::iter::from_fn(|| stack.pop()).find(|&id| seen.insert(id))?;
            stack.extend(self.nodes[id].children().iter().rev());
            Some(id)
        })
    }

    pub(crate) fn tagged(&self, id: Id, tag: &str) -> impl Iterator<Item = Id> {
        self.below(id)
            .filter(move |&id| self.nodes[id].has_tag(tag))
    }

    pub(crate) fn triggers(&self) -> impl Iterator<Item = Id> {
        let is_trigger = |&id: &Id| matches!(self.nodes[id], Node::Rule { trigger: true, .. });
        self.below(self.root).filter(is_trigger)
    }

    pub(crate) fn first_literal(&self, id: Id) -> Option<&str> {
        self.below(id).find_map(|id| match &self.nodes[id] {
            Node::Literal { literal } => Some(literal.as_str()),
            _ => None,
        })
    }

    /// The literal under the first such tag, as for the name of a tool or an argument.
    pub(crate) fn name(&self, id: Id, tag: &str) -> Option<&str> {
        self.first_literal(self.tagged(id, tag).next()?)
    }

    pub(crate) fn is_argument(&self, id: Id) -> bool {
        match &self.nodes[id] {
            Node::Rule { child, .. } => match &self.nodes[*child] {
                Node::Sequence { children } => {
                    children.iter().any(|&it| self.nodes[it].has_tag(ARGUMENT))
                }
                node => node.has_tag(ARGUMENT),
            },
            node => node.has_tag(ARGUMENT),
        }
    }

    /// The choice among a call's arguments, if that is what this node repeats.
    pub(crate) fn repeated_arguments(&self, id: Id) -> Option<Id> {
        let Node::Repetition {
            child,
            max_count: -1,
            ..
        } = &self.nodes[id]
        else {
            return None;
        };
        let is_among_arguments = |&id: &Id| match &self.nodes[id] {
            Node::Choice { children } => children.first().is_some_and(|&it| self.is_argument(it)),
            _ => false,
        };
        self.steps(child).iter().copied().find(is_among_arguments)
    }

    /// A sequence's children, or else the node alone.
    pub(crate) fn steps<'p>(&'p self, id: &'p Id) -> &'p [Id] {
        match &self.nodes[*id] {
            Node::Sequence { children } => children,
            _ => std::slice::from_ref(id),
        }
    }
}
