//! Every feature through every interface, on a small and a large input.

mod bench;
mod compaction;
mod groups;
#[path = "../kafka/java.rs"]
#[allow(dead_code, reason = "only the comparison reads the latencies")]
mod java;
mod records;
mod sheet;
#[path = "../support/mod.rs"]
pub mod support;
mod topics;
mod transactions;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use bench::Bench;
use java::{Client, Java};
use sheet::Sheet;
use support::Cluster;

/// Time each feature through the Rust client, plain gRPC stubs, Kafka's Java client, the command line and HTTP
///
/// It needs a JDK, Maven and curl, and prints a table in Markdown.
#[derive(Parser)]
#[command(after_help = "Example:\n  cargo bench --bench features -- --features codecs,topics")]
struct Args {
    #[command(flatten)]
    common: support::Args,
    /// Which features to time, each on a new cluster [default: all]
    #[arg(long, value_delimiter = ',')]
    features: Vec<Feature>,
    /// Leave out the large inputs
    #[arg(long)]
    small: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Feature {
    Codecs,
    Formats,
    Tls,
    Compaction,
    Transactions,
    Commits,
    Rebalances,
    Resizes,
    Topics,
}

impl Feature {
    /// The small input and the large one, in records, partitions or topics.
    fn sizes(self) -> [u32; 2] {
        match self {
            Self::Codecs | Self::Formats | Self::Tls | Self::Compaction => [1000, 1_000_000],
            Self::Transactions => [1, 1000],
            Self::Commits | Self::Rebalances => [16, 5000],
            Self::Resizes => [16, 2000],
            Self::Topics => [10, 10_000],
        }
    }

    async fn time(self, bench: &Bench<'_>, size: u32) -> Result<()> {
        match self {
            Self::Codecs => records::codecs(bench, size).await,
            Self::Formats => records::formats(bench, size).await,
            Self::Tls => records::tls(bench, size).await,
            Self::Compaction => compaction::run(bench, size).await,
            Self::Transactions => transactions::run(bench, size).await,
            Self::Commits => groups::commits(bench, size).await,
            Self::Rebalances => groups::rebalances(bench, size).await,
            Self::Resizes => topics::resizes(bench, size).await,
            Self::Topics => topics::listings(bench, size).await,
        }
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    support::run(&args.common, async |dir| {
        let java = Client::start(&Java::install(dir)?, "Features")?.into();
        let sheet = Sheet::default();
        for feature in Feature::value_variants() {
            if !args.features.is_empty() && !args.features.contains(feature) {
                continue;
            }
            for &size in &feature.sizes()[..if args.small { 1 } else { 2 }] {
                let cluster = match feature {
                    Feature::Tls => Cluster::locked(dir).await?,
                    _ => Cluster::start(dir).await?,
                };
                let bench = Bench::new(cluster, &java, &sheet, dir);
                feature.time(&bench, size).await?;
            }
        }
        println!("{sheet}");
        Ok(())
    })
}
