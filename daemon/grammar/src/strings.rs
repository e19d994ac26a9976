//! What a schema says of a string, as regular expressions.
//!
//! llguidance knows all this for JSON's strings. Many formats write an argument bare, though.

use llguidance::regex_to_lark;
use regex_syntax::hir::{Dot, Hir, HirKind, Look, Repetition};

/// A `pattern` may match anywhere in its string. This matches all of such a string, and has no
/// anchors. `None` for a pattern that looks around, or is none.
pub fn for_whole_string(pattern: &str) -> Option<String> {
    // In a schema, \d and \w stand for ASCII alone.
    let pattern = regex_syntax::parse(&regex_to_lark(pattern, "dw")).ok()?;
    Some(padded(&pattern, true, true)?.to_string())
}

/// Puts "anything" at each of the part's ends that is an end of the pattern and has no anchor.
fn padded(part: &Hir, first: bool, last: bool) -> Option<Hir> {
    let anything = |is_wanted: bool| match is_wanted {
        true => Hir::repetition(Repetition {
            min: 0,
            max: None,
            greedy: true,
            sub: Box::new(Hir::dot(Dot::AnyChar)),
        }),
        false => Hir::empty(),
    };
    match part.kind() {
        _ if part.properties().look_set().is_empty() => Some(Hir::concat(vec![
            anything(first),
            part.clone(),
            anything(last),
        ])),
        HirKind::Look(Look::Start) if first => Some(anything(last)),
        HirKind::Look(Look::End) if last => Some(anything(first)),
        HirKind::Capture(group) => padded(&group.sub, first, last),
        HirKind::Alternation(parts) => {
            let parts = parts.iter().map(|part| padded(part, first, last));
            Some(Hir::alternation(parts.collect::<Option<_>>()?))
        }
        HirKind::Concat(parts) => {
            let each = parts.iter().enumerate();
            let each = each
                .map(|(at, part)| padded(part, first && at == 0, last && at + 1 == parts.len()));
            Some(Hir::concat(each.collect::<Option<_>>()?))
        }
        _ => None,
    }
}

/// `None` for a format that only describes. Some of these leave out a format's rare forms.
pub fn format(name: &str) -> Option<String> {
    const DATE: &str =
        r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
    const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
    const LABEL: &str = "[[:alnum:]]([[:alnum:]-]{0,61}[[:alnum:]])?";
    const BYTE: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    const GROUP: &str = "[[:xdigit:]]{1,4}";
    const CLOCK: &str = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
    Some(match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({CLOCK})?|{CLOCK}|\d+W)"),
        "uuid" => "[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}".into(),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "email" => format!(r"[\w%+'-]+(\.[\w%+'-]+)*@{LABEL}(\.{LABEL})*"),
        "ipv4" => format!(r"({BYTE}\.){{3}}{BYTE}"),
        "ipv6" => format!(
            "({GROUP}:){{7}}{GROUP}|({GROUP}(:{GROUP}){{0,3}})?::({GROUP}(:{GROUP}){{0,2}})?"
        ),
        "uri" => r"[[:alpha:]][[:alnum:]+.-]*:([\w.~!$&'()*+,;=:@/?#-]|%[[:xdigit:]]{2})*".into(),
        _ => return None,
    })
}
