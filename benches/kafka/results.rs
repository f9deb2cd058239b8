//! Every run's figures, and their medians as JSON, a table and charts.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::brokers::System;
use crate::support::median;
use crate::works::Work;

pub type Figures = BTreeMap<&'static str, f64>;

pub const GRPC: &str = "Millrace, gRPC";
pub const SYNCING: &str = "Kafka, syncing";
pub const RELAY: &str = "Bare relay";

/// In the order of the table, each with its colour in the charts.
const SYSTEMS: [(&str, &str); 5] = [
    (System::Millrace.label(), "#0b7285"),
    (GRPC, "#66b8c4"),
    (System::Kafka.label(), "#c2571a"),
    (SYNCING, "#e9ab7a"),
    (RELAY, "#868e96"),
];
/// The figures that have a column in the table. Any other goes in the last.
const COLUMNS: [(&str, &[&str]); 7] = [
    ("Records/s", &["records_per_second"]),
    ("MB/s", &["megabytes_per_second"]),
    (
        "Acknowledged, ms",
        &["ack_p50_ms", "ack_p99_ms", "ack_p999_ms"],
    ),
    (
        "End to end, ms",
        &[
            "end_to_end_p50_ms",
            "end_to_end_p99_ms",
            "end_to_end_p999_ms",
        ],
    ),
    ("Brokers' CPU s/GiB", &["broker_cpu_seconds_per_gib"]),
    ("A broker's MiB", &["broker_memory_mib"]),
    ("Java client's cores", &["java_client_cores"]),
];
/// Each with its file's name, its title and its figure.
const CHARTS: [(&str, &str, &str); 2] = [
    (
        "rate",
        "Megabytes a second; more is better",
        "megabytes_per_second",
    ),
    (
        "cpu",
        "Brokers' CPU seconds per GiB; less is better",
        "broker_cpu_seconds_per_gib",
    ),
];
const CHARTED: [Work; 4] = [Work::Default, Work::Large, Work::Small, Work::Keyed];

#[derive(Default)]
pub struct Results {
    runs: BTreeMap<(Work, &'static str), Vec<Figures>>,
}

fn name(work: Work) -> String {
    format!("{work:?}").to_lowercase()
}

/// To three digits, or whole.
fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

impl Results {
    pub fn add(&mut self, work: Work, system: &'static str, mut figures: Figures) {
        if work != Work::Sustained {
            figures.remove("last_tenth_to_first");
        }
        eprintln!("{}", row(work, system, &figures));
        self.runs.entry((work, system)).or_default().push(figures);
    }

    /// Half of Kafka's median rate so far, with the client's defaults.
    pub fn half_rate(&self) -> Option<u64> {
        let medians = self.medians(Work::Default, System::Kafka.label())?;
        Some((medians["records_per_second"] / 2.0) as u64)
    }

    fn medians(&self, work: Work, system: &'static str) -> Option<Figures> {
        let runs = self.runs.get(&(work, system))?;
        let of = |key| {
            median(
                runs.iter()
                    .filter_map(|run| run.get(key).copied())
                    .collect(),
            )
        };
        Some(runs[0].keys().map(|&key| (key, of(key))).collect())
    }

    fn in_order(&self) -> Vec<(Work, &'static str, Figures)> {
        let mut keys = Vec::from_iter(self.runs.keys().copied());
        keys.sort_by_key(|&(work, system)| (work, SYSTEMS.iter().position(|it| it.0 == system)));
        let with_medians = |(work, system)| Some((work, system, self.medians(work, system)?));
        keys.into_iter().filter_map(with_medians).collect()
    }

    pub fn table(&self) -> String {
        let (headings, rules) = (
            COLUMNS.map(|it| it.0).join(" | "),
            "| --- ".repeat(COLUMNS.len() + 3),
        );
        let rows = self
            .in_order()
            .into_iter()
            .map(|(work, system, it)| row(work, system, &it) + "\n");
        format!(
            "| Work | System | {headings} | Other |\n{rules}|\n{}",
            String::from_iter(rows)
        )
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        let entry = |(work, system, medians)| json!({"work": name(work), "system": system, "median": medians, "runs": self.runs[&(work, system)]});
        let all = json!(Vec::from_iter(self.in_order().into_iter().map(entry)));
        std::fs::create_dir_all(dir)?;
        std::fs::write(dir.join("results.json"), format!("{all:#}\n"))?;
        for (file, title, figure) in CHARTS {
            std::fs::write(
                dir.join(file).with_extension("svg"),
                self.chart(title, figure)?,
            )?;
        }
        Ok(())
    }

    /// Bars from zero, to one scale.
    fn chart(&self, title: &str, figure: &str) -> Result<String> {
        let bars = |work| {
            let bar = move |(system, colour)| {
                Some((system, colour, *self.medians(work, system)?.get(figure)?))
            };
            SYSTEMS.into_iter().filter_map(bar)
        };
        let longest = CHARTED
            .into_iter()
            .flat_map(bars)
            .map(|it| it.2)
            .fold(0.0, f64::max);
        let (mut body, mut y) = (String::new(), 30);
        for work in CHARTED.into_iter().filter(|&it| bars(it).count() > 0) {
            y += 14;
            writeln!(
                body,
                r#"<text x="12" y="{}" font-weight="bold">{}</text>"#,
                y + 12,
                name(work)
            )?;
            for (system, colour, value) in bars(work) {
                let (width, line) = (380.0 * value / longest, y + 12);
                writeln!(
                    body,
                    r#"<text x="192" y="{line}" text-anchor="end">{system}</text>"#
                )?;
                writeln!(
                    body,
                    r#"<rect x="200" y="{y}" width="{width:.1}" height="15" fill="{colour}"/>"#
                )?;
                writeln!(
                    body,
                    r#"<text x="{:.1}" y="{line}">{}</text>"#,
                    206.0 + width,
                    rounded(value)
                )?;
                y += 19;
            }
        }
        Ok(format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="24" font-size="15">{title}</text>
{body}</svg>
"#,
            y + 10
        ))
    }
}

fn row(work: Work, system: &str, figures: &Figures) -> String {
    let mut left = figures.clone();
    let cells = COLUMNS.map(|(_, keys)| {
        let values = keys.iter().filter_map(|key| left.remove(key)).map(rounded);
        Vec::from_iter(values).join(" / ")
    });
    let others = left
        .into_iter()
        .map(|(key, value)| format!("{} {}", key.replace('_', " "), rounded(value)));
    format!(
        "| {} | {system} | {} | {} |",
        name(work),
        cells.join(" | "),
        Vec::from_iter(others).join("; ")
    )
}
