//! Turns a file or standard input into records.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, ensure};
use bytes::Bytes;
use encoding_rs_io::DecodeReaderBytesBuilder;
use millrace_client::Record;
use tokio::sync::mpsc;

use super::json;

/// The longest line, or whole input for `raw`. It leaves space for the largest record, escaped as JSON.
const MAX_LINE_BYTES: u64 = 64 << 20;
const READ_BYTES: usize = 256 << 10;
const MAX_CHUNK_RECORDS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Each line is a record's value
    Lines,
    /// Each JSON object is a record, as `consume --json` and `kcat -J` write them
    Jsonl,
    /// The whole input is one record's value
    Raw,
}

/// A record of the input.
#[derive(Debug)]
pub struct Entry {
    pub record: Record,
    pub origin: json::Origin,
    /// Where it stands, counted from 1.
    pub lines: RangeInclusive<u64>,
}

type Source = Box<dyn Read + Send>;

pub struct Input {
    source: BufReader<Source>,
    format: Format,
    key_separator: Option<String>,
    /// How many lines and bytes have been read.
    line: u64,
    bytes: usize,
}

impl Input {
    pub fn open(
        file: Option<&Path>,
        format: Format,
        key_separator: Option<String>,
    ) -> anyhow::Result<Self> {
        let mut source: Source = match file {
            Some(path) => Box::new(
                File::open(path).with_context(|| format!("cannot open {}", path.display()))?,
            ),
            None => Box::new(io::stdin()),
        };
        let is_typed = file.is_none() && io::stdin().is_terminal();
        if format != Format::Raw && !is_typed {
            // This honours a byte order mark. Without one, the bytes pass as they are.
            let mut decoder = DecodeReaderBytesBuilder::new();
            source = Box::new(decoder.utf8_passthru(true).strip_bom(true).build(source));
        }
        Ok(Self::new(source, format, key_separator))
    }

    fn new(source: Source, format: Format, key_separator: Option<String>) -> Self {
        Self {
            source: BufReader::with_capacity(READ_BYTES, source),
            format,
            key_separator,
            line: 0,
            bytes: 0,
        }
    }

    /// Reads on a thread of its own, up to the end or the first error. A chunk is sent before each read that may wait.
    pub fn read_ahead(mut self) -> mpsc::Receiver<Vec<anyhow::Result<Entry>>> {
        let (sender, chunks) = mpsc::channel(1);
        tokio::task::spawn_blocking(move || {
            let mut chunk = Vec::new();
            let mut bytes = 0;
            while let Some(entry) = self.next().transpose() {
                let has_failed = entry.is_err();
                chunk.push(entry);
                if has_failed {
                    break;
                }
                let is_full = chunk.len() >= MAX_CHUNK_RECORDS || self.bytes - bytes >= READ_BYTES;
                if is_full || !self.has_line_in_buffer() {
                    bytes = self.bytes;
                    sender.blocking_send(std::mem::take(&mut chunk))?;
                }
            }
            sender.blocking_send(chunk)
        });
        chunks
    }

    fn has_line_in_buffer(&self) -> bool {
        self.source.buffer().trim_ascii_start().contains(&b'\n')
    }

    fn next(&mut self) -> anyhow::Result<Option<Entry>> {
        loop {
            let first = self.line + 1;
            let at_line = || format!("line {first}");
            let Some(bytes) = self.read_line().with_context(at_line)? else {
                return Ok(None);
            };
            if let Some((record, origin)) = self.parse(bytes).with_context(at_line)? {
                return Ok(Some(Entry {
                    record,
                    origin,
                    lines: first..=self.line,
                }));
            }
        }
    }

    /// The record that begins on this line. A blank line has none if records have keys or are JSON.
    fn parse(&mut self, line: Bytes) -> anyhow::Result<Option<(Record, json::Origin)>> {
        if self.format != Format::Jsonl {
            let is_blank = line.trim_ascii().is_empty();
            return match self.split(line) {
                Err(_) if is_blank => Ok(None),
                record => Ok(Some((record?, json::Origin::default()))),
            };
        }
        match json::parse(&line) {
            Err(error) if error.is::<json::Unfinished>() => json::parse(&self.read_object(&line)?),
            parsed => parsed,
        }
    }

    /// The whole of a JSON object that goes on past its first line, and the rest of its last line.
    fn read_object(&mut self, first_line: &[u8]) -> anyhow::Result<Vec<u8>> {
        let mut rest = (&mut self.source).take(MAX_LINE_BYTES);
        let object = json::read_object(first_line.chain(&b"\n"[..]).chain(&mut rest));
        check_length(rest.limit() > 0)?;
        let mut object = object?;
        self.line += object.iter().filter(|&&byte| byte == b'\n').count() as u64 - 1;
        self.bytes += object.len();
        object.extend(self.read_line()?.unwrap_or_default());
        Ok(object)
    }

    fn read_line(&mut self) -> anyhow::Result<Option<Bytes>> {
        self.line += 1;
        let mut bytes = Vec::new();
        let mut source = (&mut self.source).take(MAX_LINE_BYTES + "\r\n".len() as u64);
        let read = match self.format {
            Format::Raw if self.line > 1 => return Ok(None),
            Format::Raw => source.read_to_end(&mut bytes),
            Format::Lines | Format::Jsonl => source.read_until(b'\n', &mut bytes),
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
        check_length(bytes.len() as u64 <= MAX_LINE_BYTES)?;
        self.bytes += bytes.len();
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

fn check_length(is_within_limit: bool) -> anyhow::Result<()> {
    ensure!(
        is_within_limit,
        "it is longer than the limit of {} MiB; split it into smaller records",
        MAX_LINE_BYTES >> 20
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(
        bytes: &'static [u8],
        format: Format,
        separator: Option<&str>,
    ) -> anyhow::Result<Vec<(u64, Record)>> {
        let mut input = Input::new(Box::new(bytes), format, separator.map(String::from));
        let mut records = Vec::new();
        while let Some(entry) = input.next()? {
            records.push((*entry.lines.start(), entry.record));
        }
        Ok(records)
    }

    #[test]
    fn a_line_loses_its_ending_and_nothing_else() {
        let records = read(b"a\r\n\n\xff\rb \nlast\r", Format::Lines, None).unwrap();
        let values: [&[u8]; 4] = [b"a", b"", b"\xff\rb ", b"last\r"];
        assert_eq!(
            records,
            (1..).zip(values.map(Record::new)).collect::<Vec<_>>()
        );
    }

    #[test]
    fn the_first_separator_ends_the_key_and_a_line_must_have_one() {
        let records = read(b"k::v::w\n", Format::Lines, Some("::")).unwrap();
        assert_eq!(records, [(1, Record::new("v::w").key("k"))]);
        let error = read(b"k:v\n", Format::Lines, Some("::")).unwrap_err();
        assert!(format!("{error:#}").contains(r#"no "::""#), "{error}");
    }

    #[test]
    fn blank_json_lines_are_counted_but_not_sent() {
        let records = read(b"\r\n{\"value\": \"a\"}\r\n\r\n", Format::Jsonl, None).unwrap();
        assert_eq!(records, [(2, Record::new("a"))]);
    }

    #[test]
    fn an_object_over_several_lines_counts_them_all() {
        let input = b"{\r\n  \"value\": [\r\n 1]\r\n} \r\n{\"value\": \"b\"}\n{\n}";
        let expected = [
            (1, Record::new("[\n 1]")),
            (5, Record::new("b")),
            (6, Record::default()),
        ];
        assert_eq!(read(input, Format::Jsonl, None).unwrap(), expected);
    }

    #[test]
    fn an_object_without_end_is_refused() {
        for (input, cause) in [
            (
                &b"{}\n{\"value\": \"a\"\n{}\n"[..],
                "line 2: it is not valid JSON",
            ),
            (b"{\"value\":\n", "line 1: the object has no end"),
            (
                b"{\n},\n{}",
                "line 1: it is not valid JSON: trailing characters",
            ),
        ] {
            let error = format!("{:#}", read(input, Format::Jsonl, None).unwrap_err());
            assert!(error.starts_with(cause), "{error}");
        }
    }

    #[test]
    fn raw_input_is_one_record_even_when_empty() {
        for bytes in [&b""[..], b"a\r\nb\n"] {
            assert_eq!(
                read(bytes, Format::Raw, None).unwrap(),
                [(1, Record::new(bytes))]
            );
        }
    }

    #[test]
    fn a_line_without_end_is_refused_at_the_limit() {
        let mut input = Input::new(Box::new(io::repeat(b'x')), Format::Lines, None);
        let error = input.next().unwrap_err();
        assert!(format!("{error:#}").contains("64 MiB"), "{error}");
    }
}
