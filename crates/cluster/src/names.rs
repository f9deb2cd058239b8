//! The rules for a topic's name, and the search for the name that a mistyped one stands for.

use millrace_error::{Error, ErrorKind};

const MAX_NAME_CHARACTERS: usize = 249;

/// The one of `names` that `name` is most likely a slip for.
pub fn nearest<'a>(name: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = shortened(name).to_lowercase();
    let score = |other: &str| {
        let edits = strsim::osa_distance(&name, &other.to_lowercase());
        1.0 - edits as f64 / name.len().max(other.len()) as f64
    };
    let scored = names.into_iter().map(|other| (score(other), other));
    let close = scored.filter(|(score, _)| *score >= 0.6);
    close.max_by(|a, b| a.0.total_cmp(&b.0)).map(|it| it.1)
}

/// As much of a caller's text as is worth repeating in a message.
pub fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_NAME_CHARACTERS + 1)]
}

/// Checks that a topic could have this name.
pub fn check_name(name: &str) -> Result<(), Error> {
    let is_bad = |c: &char| !c.is_ascii_alphanumeric() && !"._-".contains(*c);
    let fault = if let Some(bad) = name.chars().find(is_bad) {
        format!("has {bad:?}")
    } else if name.len() > MAX_NAME_CHARACTERS {
        format!("has {} characters", name.len())
    } else if name.is_empty() {
        "is empty".into()
    } else if name == "." || name == ".." {
        "is reserved".into()
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "the topic name {:?} {fault}; use 1 to {MAX_NAME_CHARACTERS} of the characters a-z, A-Z, 0-9, '.', '_' and '-'",
        shortened(name)
    )))
}

pub fn no_topic(name: &str, advice: &str) -> Error {
    let message = format!("topic {name:?} does not exist; {advice}");
    Error::new(ErrorKind::TopicNotFound, message)
}

pub fn gone(name: &str) -> Error {
    no_topic(name, "the one that was meant has been deleted")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_kafkas_rules() {
        for good in ["a", "email.send", "A_b-9", &"x".repeat(249)] {
            assert_eq!(check_name(good), Ok(()));
        }
        for bad in ["", ".", "..", "a b", "a/b", "é", &"x".repeat(250)] {
            assert!(check_name(bad).is_err(), "{bad}");
        }
    }
}
