//! Makes the engine's parsers take arguments in tags as models really write them.

use std::collections::BTreeSet;

use crate::peg::{Id, Node, Peg};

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
            self.children_mut(item)[0] = comma;
        } else {
            self.children_mut(choice).insert(0, first);
        }
        self.children_mut(id).remove(index);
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

    fn children_mut(&mut self, id: Id) -> &mut Vec<Id> {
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
