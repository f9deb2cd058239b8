//! What the client commands share: tables, JSON, questions, warnings and Ctrl-C.

use std::io::{self, IsTerminal, Write};

use anyhow::bail;
use comfy_table::{Table, presets};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::usage::Usage;

/// Prints a line of data. Unlike `println!`, it returns a closed pipe as an error.
pub fn print(text: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn print_json(value: &serde_json::Value) -> io::Result<()> {
    print(format_args!("{value:#}"))
}

/// What a command has done: as JSON, and as a sentence.
pub type Outcome = (serde_json::Value, String);

pub fn print_outcome((json, sentence): Outcome, as_json: bool) -> io::Result<()> {
    match as_json {
        true => print_json(&json),
        false => print(sentence),
    }
}

/// A table's row, from cells of any types that can be displayed.
macro_rules! row {
    ($($cell:expr),+ $(,)?) => { [$($cell.to_string()),+] };
}
pub(crate) use row;

pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    print(table(header, rows))
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// "1 record", "2 records".
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// A number in a table, or a dash.
pub fn cell(number: Option<u64>) -> String {
    number.map_or_else(|| "-".into(), |number| number.to_string())
}

/// Parses an argument of the form KEY=VALUE.
pub fn key_value(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    let (key, value) = pair.ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Asks before doing `action`, which cannot be undone.
pub fn confirm(action: &str) -> anyhow::Result<()> {
    if !io::stdin().is_terminal() {
        bail!(Usage(format!(
            "there is no terminal to ask on; add --yes to {action}"
        )));
    }
    eprint!("Really {action}? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        bail!("the answer was not yes, so nothing was changed");
    }
    Ok(())
}

/// Shows the client's warnings, such as that it is still trying to reach a node.
pub fn show_warnings() {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .without_time()
        .init();
}

/// A token that the first SIGINT or SIGTERM cancels. A second one ends the process at once.
pub fn stop_on_signal() -> io::Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = CancellationToken::new();
    let stopper = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if stopper.is_cancelled() {
                std::process::exit(1);
            }
            stopper.cancel();
        }
    });
    Ok(stop)
}
