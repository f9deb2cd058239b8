//! Patterns in RE2's syntax, which is Kafka's. They are translated for `regex-lite`, which lacks some of that syntax.

use std::fmt::Write;

use millrace_error::Error;
use regex_lite::{Regex, RegexBuilder};
use regex_syntax::hir::{Class, HirKind};

const MAX_PATTERN_BYTES: usize = 4 << 10;
/// For a pattern with its Unicode classes spelled out, and again for its program.
const MAX_COMPILED_PATTERN_BYTES: usize = 256 << 10;

/// Compiles a pattern that must match a name as a whole. An empty pattern counts as no pattern.
pub fn matcher(pattern: Option<&str>) -> Result<Option<Regex>, Error> {
    let Some(pattern) = pattern.filter(|pattern| !pattern.is_empty()) else {
        return Ok(None);
    };
    if pattern.len() > MAX_PATTERN_BYTES {
        let message = format!("a pattern may have up to {MAX_PATTERN_BYTES} bytes");
        return Err(Error::invalid(message));
    }
    let build = |text: &str| {
        let mut builder = RegexBuilder::new(text);
        let built = builder.size_limit(MAX_COMPILED_PATTERN_BYTES).build();
        built.map_err(|cause| cause.to_string())
    };
    let invalid = |cause| Error::invalid(format!("the pattern {pattern:?} is not valid: {cause}"));
    let text = translate(pattern).map_err(invalid)?;
    // The pattern is first built alone, or a stray bracket would pair with the brackets around the pattern.
    build(&text).map_err(invalid)?;
    build(&format!("^(?:{text})$")).map(Some).map_err(invalid)
}

/// Rewrites an RE2 pattern in the syntax of `regex-lite`.
fn translate(mut rest: &str) -> Result<String, String> {
    let mut output = String::new();
    let mut in_class = false;
    while let Some(next) = take(&mut rest) {
        match next {
            '\\' => translate_escape(&mut rest, in_class, &mut output)?,
            '[' if !in_class => {
                // A bracket that comes first in a class stands for itself.
                let opening = ["^]", "]", "^"].into_iter().find(|it| rest.starts_with(it));
                let opening = opening.unwrap_or_default();
                output.extend(["[", &opening.replace(']', r"\]")]);
                (rest, in_class) = (&rest[opening.len()..], true);
            }
            '[' if rest.starts_with(':') && rest.contains(":]") => {
                let (name, after) = rest.split_once(":]").unwrap_or_default();
                output.extend(["[", name, ":]"]);
                rest = after;
            }
            '[' | '&' | '~' if in_class => put_literal(&mut output, next),
            '{' if !in_class && !begins_with_counts(rest) => put_literal(&mut output, next),
            _ => {
                in_class &= next != ']';
                output.push(next);
            }
        }
        if output.len() > MAX_COMPILED_PATTERN_BYTES {
            return Err("it has too many Unicode classes".into());
        }
    }
    Ok(output)
}

/// `rest` follows a backslash.
fn translate_escape(rest: &mut &str, in_class: bool, output: &mut String) -> Result<(), String> {
    let is_octal = |it: char| it.is_digit(8);
    match take(rest).ok_or("it ends in a backslash")? {
        'Q' if !in_class => {
            let (quoted, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
            quoted.chars().for_each(|it| put_literal(output, it));
            *rest = after;
        }
        kind @ ('p' | 'P') => {
            let name = match take(rest) {
                Some('{') => take_through_brace(rest)?.to_owned(),
                letter => String::from_iter(letter),
            };
            let is_negated = (kind == 'P') != name.starts_with('^');
            let ranges = unicode_ranges(name.strip_prefix('^').unwrap_or(&name), is_negated)?;
            let (open, close) = if in_class { ("", "") } else { ("[", "]") };
            output.extend([open, &ranges, close]);
        }
        'x' if rest.starts_with('{') => output.extend([r"\x", take_through_brace(rest)?, "}"]),
        // A single digit other than 0 would be a backreference.
        first if first == '0' || is_octal(first) && rest.starts_with(is_octal) => {
            let (digits, after) =
                rest.split_at(rest.chars().take(2).take_while(|&it| is_octal(it)).count());
            let code = u32::from_str_radix(&format!("{first}{digits}"), 8).ok();
            put_literal(output, code.and_then(char::from_u32).unwrap_or_default());
            *rest = after;
        }
        mark if mark.is_ascii() && !mark.is_ascii_alphanumeric() => put_literal(output, mark),
        other => output.extend(['\\', other]),
    }
    Ok(())
}

/// The inside of a bracketed class, for a general category or a script.
fn unicode_ranges(name: &str, is_negated: bool) -> Result<String, String> {
    let unknown = || format!("there is no Unicode class {name:?}");
    let is_name = name.chars().all(|it| it.is_ascii_alphabetic() || it == '_');
    let class = format!(r"\{}{{{name}}}", if is_negated { 'P' } else { 'p' });
    let class = regex_syntax::parse(&class).ok().filter(|_| is_name);
    let mut output = String::new();
    match class.ok_or_else(unknown)?.kind() {
        HirKind::Class(Class::Unicode(class)) => {
            for range in class.ranges() {
                put_literal(&mut output, range.start());
                output.push('-');
                put_literal(&mut output, range.end());
            }
        }
        HirKind::Literal(only) => output.push_str(&String::from_utf8_lossy(&only.0)),
        _ => return Err(unknown()),
    }
    Ok(output)
}

/// Whether what follows a brace makes it a repetition, such as `{2}`, `{2,}` or `{2,5}`.
fn begins_with_counts(rest: &str) -> bool {
    let is_digits = |text: &str| text.bytes().all(|it| it.is_ascii_digit());
    rest.split_once('}').is_some_and(|(counts, _)| {
        let (least, most) = counts.split_once(',').unwrap_or((counts, ""));
        !least.is_empty() && is_digits(least) && is_digits(most)
    })
}

fn take(rest: &mut &str) -> Option<char> {
    let first = rest.chars().next()?;
    *rest = &rest[first.len_utf8()..];
    Some(first)
}

/// Returns what comes before the next closing brace.
fn take_through_brace<'a>(rest: &mut &'a str) -> Result<&'a str, &'static str> {
    let (inside, after) = rest.split_once('}').ok_or("a brace is not closed")?;
    *rest = after;
    Ok(inside)
}

fn put_literal(output: &mut String, literal: char) {
    _ = write!(output, r"\x{{{:x}}}", u32::from(literal));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_has_the_meaning_that_re2_gives_it() {
        let cases = [
            (r"\p{L}+-\pN", "orders-7", "orders-x"),
            (r"[\p{Lu}_]+", "ORDERS_EU", "Orders"),
            (r"\P{L}+", "2027", "a1"),
            (r"\p{^Latin}", "7", "a"),
            (r"[^\p{Nd}]+", "logs", "logs2"),
            (r"\p{Greek}+", "λόγος", "logos"),
            (r"\Qa.b\E.*", "a.b-1", "axb-1"),
            (r"a|b\Q)", "b)", "ab"),
            (r"[[:alpha:]]{2,3}", "abc", "abcd"),
            (r"[]a[&&]+", "a&[]", "b"),
            (r"a{,2}", "a{,2}", "aa"),
            (r"\141\x{62}\x63\<", "abc<", "abc"),
            (r"(?i)orders", "ORDERS", "orders2"),
        ];
        for (pattern, matched, other) in cases {
            let matcher = matcher(Some(pattern)).unwrap().unwrap();
            assert!(matcher.is_match(matched), "{pattern} {matched}");
            assert!(!matcher.is_match(other), "{pattern} {other}");
        }
    }

    #[test]
    fn a_pattern_that_re2_refuses_or_that_is_too_large_is_refused() {
        let huge = r"\pL".repeat(1000);
        let bad_classes = [r"\p{Nothing}", r"\p{L", r"\p", &huge];
        let bad_syntax = ["(", "a)(b", "a\\", r"(a)\1", "(?=a)"];
        for pattern in bad_syntax.into_iter().chain(bad_classes) {
            assert!(matcher(Some(pattern)).is_err(), "{pattern}");
        }
    }

    #[test]
    fn no_short_pattern_of_special_characters_panics_or_matches_a_longer_name() {
        let marks = Vec::from_iter(r"\[]^:{}pQx0é".chars());
        for mut number in 0..marks.len().pow(4) {
            let mut pattern = String::new();
            for _ in 0..4 {
                pattern.push(marks[number % marks.len()]);
                number /= marks.len();
            }
            let matcher = matcher(Some(&pattern)).ok().flatten();
            assert!(!matcher.is_some_and(|it| it.is_match("xxxxx")), "{pattern}");
        }
    }
}
