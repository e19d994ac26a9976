//! Writes a grammar in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest match and never goes back, whereas chat formats have no lexer. So
//! their literals are spelt a character at a time, and a longer terminal is used only where nothing
//! else can begin like it.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;
use serde_json::Value;

/// Something that can stand in a sequence.
pub type Symbol = String;

pub const EMPTY: &str = "\"\"";

/// A rule's parameter has this many bits to note which members have come. The rest of it counts.
const FLAGS: usize = 48;

#[derive(Default)]
pub struct Lark {
    text: String,
    /// The name of each body so far, since llguidance takes only 65,535 symbols.
    names: HashMap<String, Symbol>,
    declared: usize,
    schemas: Vec<GrammarWithLexer>,
}

/// One of the members of an object, or of the arguments of a call.
pub struct Member {
    pub symbol: Symbol,
    pub is_required: bool,
}

pub fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub fn regex(pattern: &str) -> String {
    format!("/{}/", regex_to_lark(pattern, ""))
}

pub fn class(ranges: impl IntoIterator<Item = (u32, u32)>, negated: bool) -> String {
    let ranges = ranges
        .into_iter()
        .map(|(from, to)| format!(r"\x{{{from:x}}}-\x{{{to:x}}}"));
    format!(
        "[{}{}]",
        if negated { "^" } else { "" },
        ranges.collect::<String>()
    )
}

impl Lark {
    pub fn finish(self, start: &str) -> TopLevelGrammar {
        let mut grammar = TopLevelGrammar::from_lark(format!("start: {start}\n{}", self.text));
        grammar.grammars.extend(self.schemas);
        grammar
    }

    /// A name for a rule that may refer to itself.
    pub fn declare(&mut self) -> Symbol {
        self.declared += 1;
        format!("r{}", self.declared)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.text, "{name}: {body}");
    }

    fn named(&mut self, body: String, is_terminal: bool) -> Symbol {
        let key = format!("{is_terminal} {body}");
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let name = self.declare();
        let name = if is_terminal {
            name.to_uppercase()
        } else {
            name
        };
        self.define(&name, &body);
        self.names.insert(key, name.clone());
        name
    }

    pub fn terminal(&mut self, body: String) -> Symbol {
        self.named(body, true)
    }

    /// A value that llguidance compiles from its JSON schema, once `check` has passed that.
    pub fn json(
        &mut self,
        schema: Value,
        check: impl FnOnce(&Value) -> Result<(), String>,
    ) -> Result<Symbol, String> {
        let key = schema.to_string();
        if !self.names.contains_key(&key) {
            check(&schema)?;
            let name = format!("json{}", self.schemas.len());
            let symbol = self.named(format!("@{name}"), false);
            self.names.insert(key.clone(), symbol);
            self.schemas.push(GrammarWithLexer {
                name: Some(name),
                json_schema: Some(schema),
                lark_grammar: None,
            });
        }
        Ok(self.names[&key].clone())
    }

    pub fn literal(&mut self, text: &str) -> Symbol {
        self.sequence(text.chars().map(|it| quoted(it.encode_utf8(&mut [0; 4]))))
    }

    pub fn sequence<S: AsRef<str>>(&mut self, parts: impl IntoIterator<Item = S>) -> Symbol {
        let parts: Vec<S> = parts
            .into_iter()
            .filter(|it| it.as_ref() != EMPTY)
            .collect();
        match &parts[..] {
            [] => EMPTY.into(),
            [only] => only.as_ref().into(),
            _ => self.named(Vec::from_iter(parts.iter().map(S::as_ref)).join(" "), false),
        }
    }

    /// `None` if there is nothing to choose from.
    pub fn choice(&mut self, options: impl IntoIterator<Item = Symbol>) -> Option<Symbol> {
        let mut options = Vec::from_iter(BTreeSet::from_iter(options));
        match options.len() {
            0 | 1 => options.pop(),
            _ => Some(self.named(options.join(" | "), false)),
        }
    }

    pub fn repeat(&mut self, symbol: &str, least: u64, most: Option<u64>) -> Symbol {
        match most {
            _ if symbol == EMPTY => EMPTY.into(),
            Some(0) => EMPTY.into(),
            Some(most) => self.named(format!("({symbol}){{{least},{most}}}"), false),
            None => self.named(format!("({symbol}){{{least},}}"), false),
        }
    }

    /// Bounded, or a model could fill its whole answer with it.
    pub fn space(&mut self) -> Symbol {
        self.named(r#""" | " " | "\n" "\n"? /[ \t]/{0,20}"#.into(), false)
    }

    /// Any text without one of the delimiters, as an automaton whose states are their beginnings.
    ///
    /// With `in_runs`, a run of characters that begin none is one lexeme. That is far quicker, but
    /// the lexer is greedy, so the run wins over a literal that could stand in its place.
    pub fn until(&mut self, delimiters: &[String], in_runs: bool) -> Symbol {
        let key = format!("until {delimiters:?} {in_runs}");
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let beginnings = delimiters
            .iter()
            .flat_map(|it| it.char_indices().map(|(at, _)| &it[..at]));
        let mut states = BTreeSet::from_iter(beginnings.chain([""]));
        states.retain(|state| !delimiters.iter().any(|it| state.contains(it)));
        let states: Vec<(&str, Symbol)> =
            states.into_iter().map(|it| (it, self.declare())).collect();
        let alphabet = BTreeSet::from_iter(delimiters.iter().flat_map(|it| it.chars()));
        let mut ways_in = vec![Vec::new(); states.len()];
        ways_in[0].push(EMPTY.to_owned());
        for (state, name) in &states {
            let mut special = Vec::new();
            for &next in &alphabet {
                let text = format!("{state}{next}");
                let is_dead = delimiters.iter().any(|it| text.ends_with(it));
                let ends = (1..states.len()).filter(|&at| text.ends_with(states[at].0));
                let target = ends.max_by_key(|&at| states[at].0.len());
                special.extend((is_dead || target.is_some()).then_some((next.into(), next.into())));
                if let Some(target) = target.filter(|_| !is_dead) {
                    ways_in[target].push(format!("{name} {}", quoted(&next.to_string())));
                }
            }
            let other = if special.is_empty() {
                "(?s:.)".into()
            } else {
                class(special, true)
            };
            let run = if in_runs && state.is_empty() { "+" } else { "" };
            let other = self.terminal(regex(&format!("{other}{run}")));
            ways_in[0].push(format!("{name} {other}"));
        }
        for ((_, name), ways) in states.iter().zip(ways_in) {
            self.define(name, &ways.join(" | "));
        }
        let name = self
            .choice(states.into_iter().map(|it| it.1))
            .expect("there is a first state");
        self.names.insert(key, name.clone());
        name
    }

    /// The members in any order with `between` them: each required one, and no other twice. Any
    /// number of `other` may come among them.
    ///
    /// Past the first [`FLAGS`], required members keep their order, and others may repeat.
    pub fn members(
        &mut self,
        mut members: Vec<Member>,
        other: Option<Symbol>,
        between: &str,
    ) -> Symbol {
        if members.is_empty() && other.is_none() {
            return EMPTY.into();
        }
        members.sort_by_key(|member| !member.is_required);
        let required = members.iter().filter(|member| member.is_required).count();
        let (next, rest, counter) = (self.declare(), self.declare(), format!("[{FLAGS}:64]"));
        let options = members.iter().enumerate().map(
            |(
                at,
                Member {
                    symbol,
                    is_required,
                },
            )| match at.checked_sub(FLAGS) {
                None => format!("{symbol} {rest}::set_bit({at}) %if bit_clear({at})"),
                Some(turn) if *is_required => {
                    format!("{symbol} {rest}::incr({counter}) %if eq({counter}, {turn})")
                }
                Some(_) => format!("{symbol} {rest}::_"),
            },
        );
        let options: Vec<_> = options
            .chain(other.iter().map(|it| format!("{it} {rest}::_")))
            .collect();
        self.define(&format!("{next}::_"), &options.join(" | "));

        let have_come = |count: usize| {
            format!(
                "and(is_ones([0:{}]), eq({counter}, {}))",
                count.min(FLAGS),
                count.saturating_sub(FLAGS)
            )
        };
        let may_end = match required {
            0 => String::new(),
            count => format!(" %if {}", have_come(count)),
        };
        let may_go_on = match other.is_some() || members.len() > required.max(FLAGS) {
            true => String::new(),
            false => format!(" %if not({})", have_come(members.len())),
        };
        self.define(
            &format!("{rest}::_"),
            &format!("{EMPTY}{may_end} | {between} {next}::_{may_go_on}"),
        );
        let none = if required == 0 { "\"\" | " } else { "" };
        self.named(format!("{none}{next}::0x0"), false)
    }
}
