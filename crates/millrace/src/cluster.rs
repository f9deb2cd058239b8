//! `millrace cluster`.

use std::io;

use anyhow::ensure;
use millrace_client::{ClusterStatus, NodeStatus};
use serde_json::json;

use crate::ClientArgs;
use crate::terminal::{self, print, print_json, print_table};

/// Look at the cluster
#[derive(clap::Args)]
#[command(after_help = "Example:\n  millrace cluster status")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Show each node, and anything that is wrong
    #[command(after_help = "Example:\n  millrace cluster status --check")]
    Status {
        /// Exit with status 1 unless the cluster is healthy
        #[arg(long)]
        check: bool,
    },
}

pub async fn run(args: Args, options: &ClientArgs) -> anyhow::Result<()> {
    terminal::show_warnings();
    let Verb::Status { check } = args.verb;
    let status = options.client().admin().cluster_status().await?;
    let shown = if options.json {
        show_json(&status)
    } else {
        show(&status)
    };
    // A closed pipe must not turn a failed check into success.
    ensure!(status.healthy || !check, "the cluster is not healthy");
    Ok(shown?)
}

fn show_json(status: &ClusterStatus) -> io::Result<()> {
    let node = |node: &NodeStatus| {
        json!({
            "id": node.id,
            "address": node.address,
            "version": node.version,
            "up": node.up,
            "leaders": node.leaders,
            "replicas": node.replicas,
        })
    };
    print_json(&json!({
        "id": status.id,
        "healthy": status.healthy,
        "problems": status.problems,
        "nodes": status.nodes.iter().map(node).collect::<Vec<_>>(),
    }))
}

fn show(status: &ClusterStatus) -> io::Result<()> {
    match (status.id.as_str(), status.healthy) {
        ("", _) => print("The cluster is not founded yet.")?,
        (id, true) => print(format_args!("Cluster {id} is healthy."))?,
        (id, false) => print(format_args!("Cluster {id} is not healthy."))?,
    }
    for problem in &status.problems {
        print(format_args!("- {problem}"))?;
    }
    let or_dash = |text: &str| if text.is_empty() { "-" } else { text }.to_owned();
    let rows = status.nodes.iter().map(|node| {
        [
            node.id.to_string(),
            or_dash(&node.address),
            if node.up { "up" } else { "down" }.to_owned(),
            or_dash(&node.version),
            node.leaders.to_string(),
            node.replicas.to_string(),
        ]
    });
    print("")?;
    print_table(
        ["NODE", "ADDRESS", "STATE", "VERSION", "LEADERS", "REPLICAS"],
        rows,
    )
}
