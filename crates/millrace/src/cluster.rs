//! `millrace cluster`.

mod lost_nodes;

use std::io;
use std::time::Duration;

use anyhow::{bail, ensure};
use futures_util::future::join_all;
use millrace_client::{Admin, ClusterStatus, NodeStatus};
use serde_json::json;

use crate::client_args::ClientArgs;
use crate::terminal::{self, confirm, counted, print, print_json, print_table};

/// How long a given server that the status does not list has to say which cluster it belongs to.
const STRAY_WAIT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Look at the cluster, and change its nodes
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
    /// Spread replicas and leaders evenly over the nodes. It goes on if this command is stopped
    #[command(after_help = "Example:\n  millrace cluster balance")]
    Balance,
    /// Move a node's replicas to the others and remove it, whether it is up or not. It goes on if this command is stopped
    #[command(after_help = "Example:\n  millrace cluster decommission 4 --yes")]
    Decommission {
        /// The node's id
        node: u32,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Give up the nodes that are down, for good, and go on from the best copies left. Records that only they had are lost
    #[command(after_help = "Example:\n  millrace cluster recover --yes")]
    Recover {
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run(args: Args, options: &ClientArgs) -> anyhow::Result<()> {
    terminal::show_warnings();
    let (admin, status) = match args.verb {
        Verb::Status { .. } => ask(&options.servers, options).await?,
        _ => ask_a_member(options).await?,
    };
    let outcome = match args.verb {
        Verb::Status { check } => {
            return report(&with_strays(status, options).await, check, options);
        }
        Verb::Balance => {
            admin.balance().await?;
            follow(options, &status, |status| !status.balancing).await?;
            (json!({"balanced": true}), "The cluster is balanced.".into())
        }
        Verb::Decommission { node, yes } => {
            // A mistyped id is reported without a question.
            if !yes && status.nodes.iter().any(|it| it.id == node) {
                confirm(&format!("move every replica off node {node} and remove it"))?;
            }
            admin.decommission(node).await?;
            let has_left = |status: &ClusterStatus| status.nodes.iter().all(|it| it.id != node);
            follow(options, &status, has_left).await?;
            let sentence = format!("Node {node} has left the cluster.");
            (json!({"node": node, "decommissioned": true}), sentence)
        }
        Verb::Recover { yes } => {
            let lost = lost_nodes::confirmed(&status, yes, options).await?;
            let restarted = admin.recover(&lost).await?;
            let nodes = counted(lost.len() as u64, "node");
            let groups = counted(restarted, "Raft group");
            (
                json!({"lost_nodes": lost, "restarted": restarted}),
                format!(
                    "Gave up {nodes}, and restarted {groups} from the best copies left. Offsets may have jumped ahead. Now restart the producers, and start empty nodes under the old ids, or add new ones."
                ),
            )
        }
    };
    Ok(terminal::print_outcome(outcome, options.json)?)
}

async fn ask(servers: &[String], options: &ClientArgs) -> anyhow::Result<(Admin, ClusterStatus)> {
    let admin = options.at(servers.into()).client()?.admin();
    let status = admin.cluster_status().await?;
    Ok((admin, status))
}

/// Adds a problem for each given server that belongs to another cluster, which no node of either can know.
async fn with_strays(mut status: ClusterStatus, options: &ClientArgs) -> ClusterStatus {
    let is_unlisted = |server: &&String| status.nodes.iter().all(|it| it.address != **server);
    let may_differ = options.servers.len() > 1 && !status.id.is_empty();
    let servers = options.servers.iter();
    let unlisted = servers.filter(|server| may_differ && is_unlisted(server));
    let asking = unlisted.map(async |server| {
        let answer = tokio::time::timeout(STRAY_WAIT, ask(std::slice::from_ref(server), options));
        let (_, other) = answer.await.ok()?.ok()?;
        (!other.id.is_empty() && other.id != status.id).then(|| {
            format!(
                "{server} belongs to another cluster, {}, so clients reach one or the other by chance; correct --servers, or that node's data.dir and --peers",
                other.id
            )
        })
    });
    let strays = Vec::from_iter(join_all(asking).await.into_iter().flatten());
    status.healthy &= strays.is_empty();
    status.problems.splice(..0, strays);
    status
}

/// Passes over nodes that are waiting to join, because they take every other node to be down.
async fn ask_a_member(options: &ClientArgs) -> anyhow::Result<(Admin, ClusterStatus)> {
    for first in 0..options.servers.len() {
        let (admin, status) = ask(&options.servers[first..], options).await?;
        if !status.id.is_empty() {
            return Ok((admin, status));
        }
    }
    bail!("no node in --servers belongs to a cluster yet; name one that does")
}

/// Shows the moves that are left until the cluster passes `is_done`. It may ask any node in `known`, because nodes may leave.
pub async fn follow(
    options: &ClientArgs,
    known: &ClusterStatus,
    is_done: impl Fn(&ClusterStatus) -> bool,
) -> anyhow::Result<()> {
    let others = known.nodes.iter().map(|it| it.address.clone());
    let admin = options.client_knowing(others)?.admin();
    let mut shown = String::new();
    loop {
        let status = admin.cluster_status().await?;
        // Another cluster may have taken over the address of a node that has left.
        if status.id == known.id && status.moves.is_some() && is_done(&status) {
            return Ok(());
        }
        let down: String = status
            .nodes
            .iter()
            .filter(|it| (!it.up || it.full) && !it.leaving)
            .map(|it| format!("; node {} is {}", it.id, state(it)))
            .collect();
        let progress = match status.moves {
            Some(moves) => format!("about {} to go{down}", counted(moves.max(1), "move")),
            None => format!("waiting for the metadata's leader{down}"),
        };
        if progress != shown {
            eprintln!("{progress}");
            shown = progress;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn state(node: &NodeStatus) -> &'static str {
    match node {
        NodeStatus { up: false, .. } => "down",
        NodeStatus { leaving: true, .. } => "leaving",
        NodeStatus { full: true, .. } => "full",
        _ => "up",
    }
}

fn report(status: &ClusterStatus, check: bool, options: &ClientArgs) -> anyhow::Result<()> {
    let shown = if options.json {
        show_json(status)
    } else {
        show(status)
    };
    // A closed pipe must not turn a failed check into success.
    let worst = status.problems.first().map_or("", String::as_str);
    ensure!(
        status.healthy || !check,
        "the cluster is not healthy: {worst}"
    );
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
            "rack": Some(&node.rack).filter(|rack| !rack.is_empty()),
            "full": node.full,
            "leaving": node.leaving,
        })
    };
    let mut json = json!({
        "id": status.id,
        "healthy": status.healthy,
        "problems": status.problems,
        "moves": status.moves,
        "balancing": status.balancing,
        "nodes": status.nodes.iter().map(node).collect::<Vec<_>>(),
    });
    if !status.warnings.is_empty() {
        json["warnings"] = json!(status.warnings);
    }
    print_json(&json)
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
    for warning in &status.warnings {
        print(format_args!("Warning: {warning}"))?;
    }
    let or_dash = |text: &str| if text.is_empty() { "-" } else { text }.to_owned();
    let rows = status.nodes.iter().map(|node| {
        [
            node.id.to_string(),
            or_dash(&node.address),
            state(node).to_owned(),
            or_dash(&node.version),
            node.leaders.to_string(),
            node.replicas.to_string(),
            or_dash(&node.rack),
        ]
    });
    print("")?;
    let header = [
        "NODE", "ADDRESS", "STATE", "VERSION", "LEADERS", "REPLICAS", "RACK",
    ];
    print_table(header, rows)
}
