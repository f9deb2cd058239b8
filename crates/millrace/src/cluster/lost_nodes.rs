//! Which nodes `cluster recover` may give up.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::bail;
use futures_util::future::{try_join, try_join_all};
use millrace_client::ClusterStatus;
use millrace_cluster::ensure_not_frozen;

use crate::client_args::ClientArgs;
use crate::terminal::confirm;

/// How long a node that is thought to be lost has to show that it is not.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// The nodes that are down, once none shows a sign of life and the operator has seen what depends on them.
pub async fn confirmed(
    status: &ClusterStatus,
    yes: bool,
    options: &ClientArgs,
) -> anyhow::Result<Vec<u32>> {
    let down = || status.nodes.iter().filter(|node| !node.up);
    let lost = Vec::from_iter(down().map(|node| node.id));
    // The node that gave the status may merely be cut off, so every node that this machine can reach is asked.
    let mut addresses = BTreeSet::from_iter(status.nodes.iter().map(|node| &node.address));
    addresses.extend(&options.servers);
    addresses.retain(|address| !address.is_empty() && !lost.is_empty());
    let asking = addresses
        .into_iter()
        .map(|address| ensure_unseen(address, &lost, status, options));
    try_join(
        try_join_all(asking),
        try_join_all(down().map(async |it| Ok(ensure_not_frozen(it.id, &it.address).await?))),
    )
    .await?;

    for problem in &status.problems {
        eprintln!("{problem}");
    }
    if !yes {
        confirm(&format!(
            "give up the nodes that are down, {lost:?}, and any records that only they had"
        ))?;
    }
    Ok(lost)
}

async fn ensure_unseen(
    address: &str,
    lost: &[u32],
    status: &ClusterStatus,
    options: &ClientArgs,
) -> anyhow::Result<()> {
    let client = options.at(vec![address.into()]).client()?;
    let admin = client.with_timeout(ANSWER_TIMEOUT).admin();
    let theirs = admin.cluster_status().await.ok();
    let nodes = theirs
        .filter(|theirs| theirs.id == status.id)
        .map(|theirs| theirs.nodes);
    match nodes
        .into_iter()
        .flatten()
        .find(|node| node.up && lost.contains(&node.id))
    {
        Some(running) => bail!(
            "node {} is running, says the node at {address}, so nothing was given up; repair the links between the nodes, and the cluster goes on with no loss",
            running.id
        ),
        None => Ok(()),
    }
}
