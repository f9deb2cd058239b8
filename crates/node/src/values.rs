//! Parsers for the kinds of value that settings have. Each error says what to give instead.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use tonic::transport::Uri;

pub fn address(text: &str) -> Result<String, String> {
    let rebuilt = text.parse::<Uri>().ok().and_then(|uri| {
        let host = uri.host().filter(|host| !host.is_empty())?;
        Some(format!("{host}:{}", uri.port_u16()?))
    });
    (rebuilt.as_deref() == Some(text))
        .then(|| text.to_lowercase())
        .ok_or_else(|| format!("write {text:?} as HOST:PORT, such as 10.0.0.1:7500"))
}

/// An address that others are to connect to.
pub fn reachable(text: &str) -> Result<String, String> {
    if text.starts_with("0.0.0.0:") || text.starts_with("[::]:") || text.ends_with(":0") {
        return Err(format!(
            "nobody can connect to {text}, so give the host's own name or number, and its port"
        ));
    }
    address(text)
}

pub fn switch(text: &str) -> Result<bool, String> {
    let switch = text.to_lowercase().parse();
    switch.map_err(|_| "give true or false".into())
}

pub fn count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| "give a whole number above 0".into())
}

pub fn size(bounds: RangeInclusive<u64>) -> impl FnOnce(&str) -> Result<usize, String> {
    let least = ByteSize(*bounds.start());
    let most = ByteSize(*bounds.end());
    move |text| match text.parse() {
        Ok(ByteSize(bytes)) if bounds.contains(&bytes) => Ok(bytes as usize),
        _ => Err(format!("give a size from {least} to {most}")),
    }
}

pub fn time(bounds_ms: RangeInclusive<u64>) -> impl FnOnce(&str) -> Result<Duration, String> {
    let bounds = [*bounds_ms.start(), *bounds_ms.end()].map(Duration::from_millis);
    let [least, most] = bounds.map(humantime::format_duration);
    move |text| {
        let millis = text.parse().map(Duration::from_millis);
        match millis.or_else(|_| humantime::parse_duration(text)) {
            Ok(time) if (bounds[0]..=bounds[1]).contains(&time) => Ok(time),
            _ => Err(format!(
                "give milliseconds or a duration, from {least} to {most}"
            )),
        }
    }
}
