//! Rewrites a schema's regular expression in the few forms that the engine's grammars take.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

/// The engine unrolls a repeat, and drops or refuses one of twice this many.
pub const MOST_REPEATS: u32 = 1000;

/// A pattern all of whose matches match `pattern`, and need no escape in a JSON string.
pub fn enforceable(pattern: &str) -> Option<String> {
    // In a schema these stand for ASCII alone.
    let ascii = pattern
        .replace(r"\\", r"\x5c")
        .replace(r"\d", "[0-9]")
        .replace(r"\w", "[0-9A-Za-z_]");
    let (text, _) = rewrite(&regex_syntax::parse(&ascii).ok()?, true, true)?;
    Some(format!("^{text}$"))
}

/// The text, and how many rules it unrolls to. `first` and `last` say where an anchor may stand.
fn rewrite(part: &Hir, first: bool, last: bool) -> Option<(String, u32)> {
    let (text, size) = match part.kind() {
        HirKind::Empty => (String::new(), 0),
        HirKind::Look(Look::Start) if first => (String::new(), 0),
        HirKind::Look(Look::End) if last => (String::new(), 0),
        HirKind::Look(_) | HirKind::Class(Class::Bytes(_)) => return None,
        HirKind::Literal(literal) => {
            let each = str::from_utf8(&literal.0).ok()?.chars();
            let classes = each.map(|it| class(ClassUnicode::new([ClassUnicodeRange::new(it, it)])));
            (classes.collect::<Option<_>>()?, 0)
        }
        HirKind::Class(Class::Unicode(characters)) => (class(characters.clone())?, 0),
        HirKind::Capture(group) => rewrite(&group.sub, first, last)?,
        HirKind::Repetition(repeat) => {
            let (text, size) = rewrite(&repeat.sub, false, false)?;
            let most = repeat.max.map_or(String::new(), |most| most.to_string());
            let copies = repeat.max.unwrap_or(repeat.min).max(1);
            (
                format!("({text}){{{},{most}}}", repeat.min),
                copies.saturating_mul(size + 1),
            )
        }
        HirKind::Concat(parts) => {
            let parts = parts.iter().enumerate().map(|(index, part)| {
                rewrite(part, first && index == 0, last && index + 1 == parts.len())
            });
            join(parts, "")?
        }
        HirKind::Alternation(parts) => {
            let (text, size) = join(parts.iter().map(|part| rewrite(part, first, last)), "|")?;
            (format!("({text})"), size + 1)
        }
    };
    (size <= MOST_REPEATS).then_some((text, size))
}

fn join(
    parts: impl Iterator<Item = Option<(String, u32)>>,
    between: &str,
) -> Option<(String, u32)> {
    let (texts, sizes): (Vec<_>, Vec<_>) = parts.collect::<Option<_>>()?;
    Some((
        texts.join(between),
        sizes.into_iter().fold(0, u32::saturating_add),
    ))
}

fn class(mut characters: ClassUnicode) -> Option<String> {
    let escaped = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
    characters.difference(&ClassUnicode::new(
        escaped.map(|(from, to)| ClassUnicodeRange::new(from, to)),
    ));
    let ranges = characters.iter().map(|range| {
        format!(
            r"\U{:08X}-\U{:08X}",
            u32::from(range.start()),
            u32::from(range.end())
        )
    });
    (!characters.ranges().is_empty()).then(|| format!("[{}]", ranges.collect::<String>()))
}

#[cfg(test)]
mod tests {
    use super::enforceable;

    #[test]
    fn a_pattern_is_anchored_and_kept_out_of_what_would_end_its_string() {
        let (digits, a) = (r"[\U00000030-\U00000039]", r"[\U00000061-\U00000061]");
        assert_eq!(
            enforceable(r"a\d{2}"),
            Some(format!("^{a}({digits}){{2,2}}$"))
        );
        assert_eq!(enforceable(r"^a$|^\d$"), Some(format!("^({a}|{digits})$")));
        assert_eq!(
            enforceable("[ -#]").as_deref(),
            Some(r"^[\U00000020-\U00000021\U00000023-\U00000023]$")
        );
        for beyond in [
            r"(?=a)b",
            r"(a)\1",
            r"\bword",
            "a^b",
            "\"",
            r"\\d",
            "(a{100}){100}",
            "(",
        ] {
            assert_eq!(enforceable(beyond), None, "{beyond}");
        }
    }
}
