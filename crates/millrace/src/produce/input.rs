//! Turns a file or standard input into records.

use std::path::Path;

use anyhow::{Context, ensure};
use bytes::Bytes;
use millrace_client::Record;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use crate::jsonl;

/// The longest line, or whole input for `raw`. It leaves room for the largest record, escaped as JSON.
const MAX_LINE_BYTES: u64 = 64 << 20;
const READ_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Each line is a record's value
    Lines,
    /// Each line is a JSON object, as `consume --json` writes
    Jsonl,
    /// The whole input is one record's value
    Raw,
}

pub struct Input {
    source: BufReader<Box<dyn AsyncRead + Send + Unpin>>,
    format: Format,
    key_separator: Option<String>,
    /// The line that was read last or is being read, counted from 1.
    pub line: u64,
}

impl Input {
    pub async fn open(
        file: Option<&Path>,
        format: Format,
        key_separator: Option<String>,
    ) -> anyhow::Result<Self> {
        let source: Box<dyn AsyncRead + Send + Unpin> = match file {
            Some(path) => {
                let file = tokio::fs::File::open(path).await;
                Box::new(file.with_context(|| format!("cannot open {}", path.display()))?)
            }
            None => Box::new(tokio::io::stdin()),
        };
        Ok(Self::new(source, format, key_separator))
    }

    fn new(
        source: Box<dyn AsyncRead + Send + Unpin>,
        format: Format,
        key_separator: Option<String>,
    ) -> Self {
        Self {
            source: BufReader::with_capacity(READ_BYTES, source),
            format,
            key_separator,
            line: 0,
        }
    }

    /// The next record, and the partition that its line names.
    pub async fn next(&mut self) -> anyhow::Result<Option<(Record, Option<u32>)>> {
        while let Some(bytes) = self.read().await? {
            let parsed = match self.format {
                Format::Jsonl => jsonl::parse(&bytes)?,
                Format::Lines | Format::Raw => Some((self.split(bytes)?, None)),
            };
            if parsed.is_some() {
                return Ok(parsed);
            }
        }
        Ok(None)
    }

    async fn read(&mut self) -> anyhow::Result<Option<Bytes>> {
        self.line += 1;
        let mut bytes = Vec::new();
        let mut source = (&mut self.source).take(MAX_LINE_BYTES + "\r\n".len() as u64);
        let read = match self.format {
            Format::Raw if self.line > 1 => return Ok(None),
            Format::Raw => source.read_to_end(&mut bytes).await,
            Format::Lines | Format::Jsonl => source.read_until(b'\n', &mut bytes).await,
        };
        let at_end = read.context("cannot read the input")? == 0;
        if self.format != Format::Raw {
            if at_end {
                return Ok(None);
            }
            if bytes.pop_if(|last| *last == b'\n').is_some() {
                bytes.pop_if(|last| *last == b'\r');
            }
        }
        ensure!(
            bytes.len() as u64 <= MAX_LINE_BYTES,
            "it is longer than the limit of {} MiB; split it into smaller records",
            MAX_LINE_BYTES >> 20
        );
        Ok(Some(bytes.into()))
    }

    fn split(&self, line: Bytes) -> anyhow::Result<Record> {
        let Some(separator) = &self.key_separator else {
            return Ok(Record::new(line));
        };
        let found = line
            .windows(separator.len())
            .position(|window| window == separator.as_bytes());
        let at = found.with_context(|| {
            format!("it has no {separator:?} after a key; give every line a key, or leave out --key-separator")
        })?;
        Ok(Record::new(line.slice(at + separator.len()..)).key(line.slice(..at)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(
        bytes: &'static [u8],
        format: Format,
        separator: Option<&str>,
    ) -> anyhow::Result<Vec<(u64, Record)>> {
        let mut input = Input::new(Box::new(bytes), format, separator.map(String::from));
        let mut records = Vec::new();
        while let Some((record, _)) = input.next().await? {
            records.push((input.line, record));
        }
        Ok(records)
    }

    #[tokio::test]
    async fn a_line_loses_its_ending_and_nothing_else() {
        let records = read(b"a\r\n\n\xff\rb \nlast\r", Format::Lines, None)
            .await
            .unwrap();
        let values: [&[u8]; 4] = [b"a", b"", b"\xff\rb ", b"last\r"];
        assert_eq!(
            records,
            (1..).zip(values.map(Record::new)).collect::<Vec<_>>()
        );
    }

    #[tokio::test]
    async fn the_first_separator_ends_the_key_and_a_line_must_have_one() {
        let records = read(b"k::v::w\n", Format::Lines, Some("::")).await.unwrap();
        assert_eq!(records, [(1, Record::new("v::w").key("k"))]);
        let error = read(b"k:v\n", Format::Lines, Some("::")).await.unwrap_err();
        assert!(error.to_string().contains(r#"no "::""#), "{error}");
    }

    #[tokio::test]
    async fn blank_json_lines_are_counted_but_not_sent() {
        let records = read(b"\r\n{\"value\": \"a\"}\r\n\r\n", Format::Jsonl, None)
            .await
            .unwrap();
        assert_eq!(records, [(2, Record::new("a"))]);
    }

    #[tokio::test]
    async fn raw_input_is_one_record_even_when_empty() {
        for bytes in [&b""[..], b"a\r\nb\n"] {
            assert_eq!(
                read(bytes, Format::Raw, None).await.unwrap(),
                [(1, Record::new(bytes))]
            );
        }
    }

    #[tokio::test]
    async fn a_line_without_end_is_refused_at_the_limit() {
        let mut input = Input::new(Box::new(tokio::io::repeat(b'x')), Format::Lines, None);
        let error = input.next().await.unwrap_err();
        assert!(error.to_string().contains("64 MiB"), "{error}");
    }
}
