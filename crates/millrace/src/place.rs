//! Reads and finds a place in a partition, as `--from` and `--to` take it.

use millrace_client::{Admin, Error, PartitionOffset, StartAt};
use millrace_record::now_ms;

pub fn parse(text: &str) -> Result<StartAt, &'static str> {
    parse_at(text.trim(), now_ms()).ok_or(
        "write start, end, an offset, an age such as 10m, or a time with its zone such as 2026-01-31T09:00:00Z",
    )
}

/// The offset of `place` in one partition of a topic, or in each.
pub async fn find(
    admin: &Admin,
    topic: &str,
    partition: Option<u32>,
    place: StartAt,
) -> Result<Vec<PartitionOffset>, Error> {
    match partition {
        Some(partition) => Ok(vec![admin.find_offset(topic, partition, place).await?]),
        None => admin.list_offsets(topic, place).await,
    }
}

fn parse_at(text: &str, now_ms: i64) -> Option<StartAt> {
    if text.eq_ignore_ascii_case("start") {
        return Some(StartAt::Start);
    }
    if text.eq_ignore_ascii_case("end") {
        return Some(StartAt::End);
    }
    if let Ok(offset) = text.parse() {
        return Some(StartAt::Offset(offset));
    }
    if let Ok(age) = humantime::parse_duration(text) {
        let age_ms = i64::try_from(age.as_millis()).ok()?;
        return Some(StartAt::Timestamp(now_ms - age_ms));
    }
    parse_time(text).map(StartAt::Timestamp)
}

/// The milliseconds since 1970 of an RFC 3339 time with its zone.
pub fn parse_time(text: &str) -> Option<i64> {
    // The parser would take a time without a zone as UTC, which the person may not mean.
    let has_zone = text
        .get("YYYY-MM-DD".len()..)?
        .contains(['Z', 'z', '+', '-']);
    if !has_zone || !text.is_ascii() {
        return None;
    }
    let time: prost_types::Timestamp = text.to_uppercase().parse().ok()?;
    time.seconds
        .checked_mul(1000)?
        .checked_add(i64::from(time.nanos / 1_000_000))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_an_end_an_offset_an_age_or_a_time_with_its_zone() {
        let new_year = Some(StartAt::Timestamp(1_767_225_600_000));
        let cases = [
            ("Start", Some(StartAt::Start)),
            ("end", Some(StartAt::End)),
            ("0", Some(StartAt::Offset(0))),
            ("10m", Some(StartAt::Timestamp(400_000))),
            ("2026-01-01T00:00:00Z", new_year),
            ("2026-01-01t02:00:00.000+02:00", new_year),
            ("2026-01-01T00:00:00", None),
            ("2026-01-01", None),
            ("-1", None),
        ];
        for (text, place) in cases {
            assert_eq!(parse_at(text, 1_000_000), place, "{text}");
        }
    }
}
