//! Makes the engine's parsers take arguments in tags as models really write them.

use std::collections::BTreeSet;

use crate::peg::{ARGUMENT, Id, Node, Peg};

impl Peg {
    pub(crate) fn loosen_arguments(&mut self) {
        let all: Vec<Id> = self.below(self.root).collect();
        let first_literals = |tag| {
            self.tagged(self.root, tag)
                .filter_map(|id| self.first_literal(id))
        };
        let followers = first_literals("tool-arg-open").chain(first_literals("tool-close"));
        let followers: BTreeSet<String> = followers.map(|it| it.trim().to_owned()).collect();
        for id in all {
            self.take_in_any_order(id);
            self.close_without_line_breaks(id, &followers);
        }
    }

    /// Most formats write a string bare, and read `null` as one even where the argument may be null.
    pub(crate) fn read_null(&mut self, is_nullable: impl Fn(&str) -> bool) {
        for id in Vec::from_iter(self.tagged(self.root, ARGUMENT)) {
            let is_only_text = self.tagged(id, "tool-arg-value").next().is_none();
            let child = self.nodes[id].children()[0];
            if is_only_text
                && self.name(id, "tool-arg-name").is_some_and(&is_nullable)
                && let Some(null) = self.with_null(child)
            {
                // Atomic, so that nothing is streamed while it may still be either.
                let children = vec![self.add(Node::Atomic { child: null }), child];
                let child = self.add(Node::Choice { children });
                self.nodes[id].children_mut()[0] = child;
            }
        }
    }

    /// A copy of the node with `null` in the place of its string, if it has one.
    fn with_null(&mut self, id: Id) -> Option<Id> {
        if self.nodes[id].has_tag("tool-arg-string-value") {
            let (child, tag) = (self.literal("null"), "tool-arg-value".into());
            return Some(self.add(Node::Tag { child, tag }));
        }
        self.tagged(id, "tool-arg-string-value").next()?;
        let mut copy = self.nodes[id].clone();
        for child in copy.children_mut() {
            *child = self.with_null(*child).unwrap_or(*child);
        }
        Some(match copy {
            // A rule's name stands for one node.
            Node::Rule { child, .. } => child,
            copy => self.add(copy),
        })
    }

    /// The engine wants a required argument first, and then takes the others in any order.
    fn take_in_any_order(&mut self, id: Id) {
        let Node::Sequence { children } = &self.nodes[id] else {
            return;
        };
        let found = children.windows(2).enumerate().find_map(|(index, pair)| {
            let choice = self.repeated_arguments(pair[1])?;
            (pair[0] == choice || self.is_argument(pair[0]))
                .then_some((index, pair[0], pair[1], choice))
        });
        let Some((index, first, repetition, choice)) = found else {
            return;
        };
        if first == choice {
            // A list with commas, of which the first item has none.
            let item = self.nodes[repetition].children()[0];
            let comma = self.optional(self.nodes[item].children()[0]);
            self.list_mut(item)[0] = comma;
        } else {
            self.list_mut(choice).insert(0, first);
        }
        self.list_mut(id).remove(index);
    }

    /// A closing tag that should stand on a line of its own also counts without the line breaks,
    /// but only right before what can follow an argument. Anywhere else it is the argument's text.
    fn close_without_line_breaks(&mut self, id: Id, followers: &BTreeSet<String>) {
        match self.nodes[id].clone() {
            Node::Tag { child, tag } if tag == "tool-arg-close" => {
                let Node::Literal { literal } = self.nodes[child].clone() else {
                    return;
                };
                let Some(parts) = padded(&literal) else {
                    return;
                };
                let [before, core, after] = parts.map(|text| self.literal(text));
                let children = followers.iter().map(|text| self.literal(text)).collect();
                let follower = self.add(Node::Choice { children });
                let follower = self.add(Node::And { child: follower });
                let children = vec![self.optional(before), core, self.optional(after), follower];
                let children = vec![child, self.add(Node::Sequence { children })];
                let child = self.add(Node::Choice { children });
                self.nodes[id] = Node::Tag { child, tag };
            }
            Node::Tag { tag, .. } if tag == "tool-arg-string-value" => {
                let is_until = |&id: &Id| matches!(self.nodes[id], Node::Until { .. });
                let until = self.below(id).find(is_until);
                if let Some(Node::Until { delimiters }) = until.map(|id| &mut self.nodes[id])
                    && let [only] = &delimiters.clone()[..]
                    && let Some([before, core, after]) = padded(only)
                {
                    for (before, after) in [("", ""), ("", after), (before, "")] {
                        delimiters.extend(
                            followers
                                .iter()
                                .map(|next| format!("{before}{core}{after}{next}")),
                        );
                    }
                }
            }
            _ => {}
        }
    }

    fn literal(&mut self, text: &str) -> Id {
        self.add(Node::Literal {
            literal: text.into(),
        })
    }

    fn optional(&mut self, child: Id) -> Id {
        self.add(Node::Repetition {
            child,
            min_count: 0,
            max_count: 1,
        })
    }

    fn list_mut(&mut self, id: Id) -> &mut Vec<Id> {
        match &mut self.nodes[id] {
            Node::Sequence { children } | Node::Choice { children } => children,
            _ => unreachable!("it was found as a sequence or a choice"),
        }
    }
}

/// The white space before a tag, the tag, and the white space after it, if it has any.
fn padded(text: &str) -> Option<[&str; 3]> {
    let core = text.trim();
    let (before, after) = text.split_once(core)?;
    (core != text && !core.is_empty()).then_some([before, core, after])
}
