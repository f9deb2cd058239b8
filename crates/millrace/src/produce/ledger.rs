//! What became of each input line, for when not all were stored.

use std::fmt;
use std::ops::RangeInclusive;

/// The most runs of lines that are listed for one fate.
const MAX_LISTED_RUNS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Stored,
    InDoubt,
    NotStored,
}

/// Runs of lines with one fate. Sending stops at the first failure, so there are no more runs than records in flight.
#[derive(Default)]
pub struct Ledger {
    runs: Vec<(Fate, u64, u64)>,
    pub stored: u64,
}

impl Ledger {
    /// Notes the lines of one record. Records must come in order.
    pub fn note(&mut self, lines: &RangeInclusive<u64>, fate: Fate) {
        self.stored += u64::from(fate == Fate::Stored);
        match self.runs.last_mut() {
            Some((same, _, last)) if *same == fate => *last = *lines.end(),
            _ => self.runs.push((fate, *lines.start(), *lines.end())),
        }
    }

    fn lines(&self, fate: Fate) -> Option<String> {
        let runs: Vec<_> = self.runs.iter().filter(|run| run.0 == fate).collect();
        let &&(_, first, _) = runs.first()?;
        let &&(_, _, last) = runs.last()?;
        let listed = runs.iter().take(MAX_LISTED_RUNS).map(|(_, first, last)| {
            if first == last {
                first.to_string()
            } else {
                format!("{first}-{last}")
            }
        });
        let noun = if first == last { "line" } else { "lines" };
        let mut text = format!("{noun} {}", listed.collect::<Vec<_>>().join(", "));
        if runs.len() > MAX_LISTED_RUNS {
            text += &format!(", and others up to {last} (--json prints every stored line)");
        }
        Some(text)
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, fate) in [("stored", Fate::Stored), ("in doubt", Fate::InDoubt)] {
            let lines = self.lines(fate);
            writeln!(f, "  {label}: {}", lines.as_deref().unwrap_or("none"))?;
        }
        let unsent = self.runs.last().map_or(1, |(_, _, last)| last + 1);
        match self.lines(Fate::NotStored) {
            Some(lines) => write!(f, "  not stored: {lines}, and any from line {unsent} on"),
            None => write!(f, "  not stored: any from line {unsent} on"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Fate::*;
    use super::*;

    #[test]
    fn every_line_is_accounted_for_in_runs() {
        let mut ledger = Ledger::default();
        for (line, fate) in (1..).zip([Stored, Stored, InDoubt, Stored, NotStored, NotStored]) {
            ledger.note(&(line..=line), fate);
        }
        assert_eq!(
            ledger.to_string(),
            "  stored: lines 1-2, 4\n  in doubt: line 3\n  not stored: lines 5-6, and any from line 7 on"
        );
    }
}
