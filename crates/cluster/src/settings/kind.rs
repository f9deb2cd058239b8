//! The values that a setting takes, as Kafka writes them and as people do.

use bytesize::ByteSize;

/// A type of value, with its bounds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SettingKind {
    /// `true` or `false`.
    Boolean,
    /// A boolean that cannot be true, with the reason.
    Off(&'static str),
    /// One of these words.
    Choice(&'static [&'static str]),
    /// Any number of these words, with commas between them.
    Choices(&'static [&'static str]),
    /// A 32-bit number from the first bound to the second.
    Int(i32, i32),
    /// A 64-bit number from this bound up.
    Long(i64),
    /// A number from 0 to 1.
    Ratio,
    /// From 1 to 9, or -1 for the codec's own default.
    GzipLevel,
    /// `*`, or any number of `PARTITION:NODE`.
    Replicas,
    /// A release of Kafka, such as `2.8` or `3.0-IV1`.
    Release,
}

impl SettingKind {
    /// Checks a value as Kafka does, and gives it in the form in which Kafka shows it.
    pub(super) fn parse(self, text: &str) -> Option<String> {
        let text = text.trim();
        let number = |is_within: &dyn Fn(i64) -> bool| {
            let number = text.parse().ok().filter(|&number| is_within(number));
            number.map(|number| number.to_string())
        };
        match self {
            Self::Boolean => any_case(text, &["true", "false"]).map(Into::into),
            Self::Off(_) => any_case(text, &["false"]).map(Into::into),
            Self::Choice(words) => words.contains(&text).then(|| text.into()),
            Self::Choices(words) => list(text, |item| words.contains(&item)),
            Self::Int(least, most) => number(&|it| (least.into()..=most.into()).contains(&it)),
            Self::Long(least) => number(&|it| it >= least),
            Self::GzipLevel => number(&|it| it == -1 || (1..=9).contains(&it)),
            Self::Ratio => {
                let ratio = text.parse::<f64>().ok();
                let ratio = ratio.filter(|ratio| (0.0..=1.0).contains(ratio));
                ratio.map(|ratio| ratio.to_string())
            }
            Self::Replicas if text == "*" => Some(text.into()),
            Self::Replicas => list(text, |item| {
                let pair = item.split_once(':');
                item.is_empty() || pair.is_some_and(|it| is_digits(it.0) && is_digits(it.1))
            }),
            Self::Release => {
                let (release, step) = text.split_once("-IV").unwrap_or((text, "0"));
                let is_release = release.contains('.') && release.split('.').all(is_digits);
                (is_release && is_digits(step)).then(|| text.into())
            }
        }
    }

    /// Puts what only people write in Kafka's terms: units, other letter case, and 0 for the least value there is.
    pub(super) fn translate(self, name: &str, text: &str) -> Option<String> {
        let text = text.trim();
        let least = match self {
            Self::Choice(words) => return any_case(text, words).map(Into::into),
            Self::Int(least, _) => least.into(),
            Self::Long(least) => least,
            _ => return None,
        };
        let amount = text.parse().ok().or_else(|| match unit(name)? {
            Unit::Milliseconds => {
                let duration = humantime::parse_duration(text).ok()?;
                duration.as_millis().try_into().ok()
            }
            Unit::Bytes => Some(text.parse::<ByteSize>().ok()?.as_u64()),
        });
        Some(i64::try_from(amount?).ok()?.max(least).to_string())
    }

    /// What to give in place of a bad value.
    pub(super) fn expected(self) -> String {
        match self {
            Self::Boolean => "true or false".into(),
            Self::Off(reason) => format!("false, because {reason}"),
            Self::Choice(words) => format!("one of {}", words.join(", ")),
            Self::Choices(words) => format!("{}, or {}", words.join(", "), words.join(",")),
            Self::Int(least, most) => format!("a whole number from {least} to {most}"),
            Self::Long(i64::MIN | -1) => "a whole number, or -1 for no limit".into(),
            Self::Long(least) => format!("a whole number from {least} up"),
            Self::Ratio => "a number from 0 to 1".into(),
            Self::GzipLevel => "a level from 1 to 9, or -1".into(),
            Self::Replicas => "*, or a list such as 0:1,1:2 of partitions and their nodes".into(),
            Self::Release => "a release of Kafka such as 3.0".into(),
        }
    }
}

/// What a setting counts.
pub(super) enum Unit {
    Milliseconds,
    Bytes,
}

pub(super) fn unit(name: &str) -> Option<Unit> {
    match name.rsplit('.').next()? {
        "ms" => Some(Unit::Milliseconds),
        "bytes" => Some(Unit::Bytes),
        _ => None,
    }
}

fn any_case(text: &str, words: &[&'static str]) -> Option<&'static str> {
    let mut words = words.iter().copied();
    words.find(|word| word.eq_ignore_ascii_case(text))
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The items in their order, without spaces or repeats.
fn list(text: &str, is_item: impl Fn(&str) -> bool) -> Option<String> {
    let mut seen = std::collections::HashSet::new();
    let items = text.split(',').map(str::trim).filter(|_| !text.is_empty());
    let items = Vec::from_iter(items.filter(|item| seen.insert(*item)));
    let is_list = items.iter().all(|item| is_item(item));
    is_list.then(|| items.join(","))
}
