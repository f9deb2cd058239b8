//! The table of times: a row for each task, and a column for each interface.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub enum Interface {
    Rust,
    Stubs,
    Kafka,
    Cli,
    Http,
}

const HEADINGS: [&str; 5] = ["Rust client", "gRPC stubs", "Kafka's client", "CLI", "HTTP"];

type Times = [Option<Duration>; HEADINGS.len()];

#[derive(Default)]
pub struct Sheet(RefCell<Vec<(String, Times)>>);

impl Sheet {
    pub fn note(&self, task: &str, interface: Interface, time: Duration) {
        let mut rows = self.0.borrow_mut();
        let known = rows.iter().position(|(name, _)| name == task);
        let row = known.unwrap_or_else(|| {
            rows.push((task.into(), Times::default()));
            rows.len() - 1
        });
        rows[row].1[interface as usize] = Some(time);
    }
}

impl Display for Sheet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "| Milliseconds to | {} |", HEADINGS.join(" | "))?;
        write!(out, "| --- |{}", " --- |".repeat(HEADINGS.len()))?;
        for (task, times) in self.0.borrow().iter() {
            write!(out, "\n| {task} |")?;
            for time in times {
                match time.map(|it| it.as_secs_f64() * 1e3) {
                    Some(ms) => write!(out, " {ms:.*} |", usize::from(ms < 10.0))?,
                    None => write!(out, " |")?,
                }
            }
        }
        Ok(())
    }
}
