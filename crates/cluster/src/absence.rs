//! Makes sure that the nodes which a recovery would give up are gone, and not merely cut off from this one.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use millrace_error::Error;
use millrace_record::NodeId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::Catalog;
use crate::discovery::Discovery;
use crate::wire::Contact;

/// How long a node that is thought to be lost has to show that it is not.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// Neither HTTP/2 nor TLS, so that a live node or proxy hangs up at it.
const PROBE: &[u8] = b"GET / HTTP/1.0\r\nHost: millrace\r\n\r\n";

/// The service name under which a member answers gRPC's health check, which needs no login. No other process knows it.
pub fn health_name(cluster: &str, node: NodeId) -> String {
    format!("millrace.node/{cluster}/{node}")
}

fn running(node: u32, evidence: &str) -> Error {
    Error::invalid(format!(
        "node {node} is running, because {evidence}, so nothing was given up; repair the link to it, and the cluster goes on with no loss"
    ))
}

/// Looks for each of `gone` at its peer addresses, at its address for clients, and through every survivor.
pub async fn confirm(
    discovery: &Discovery,
    catalog: &Catalog,
    gone: &BTreeSet<NodeId>,
) -> Result<(), Error> {
    let mut others = discovery.roster.lock().nodes.clone();
    others.remove(&discovery.replication.node().0);
    try_join_all(others.iter().map(async |(&node, contact)| {
        match gone.contains(&NodeId(node)) {
            true => tokio::try_join!(
                silent_to_peers(discovery, node, contact),
                silent_to_clients(discovery, catalog, node)
            )
            .map(drop),
            false => unseen_by(discovery, node, contact, gone).await,
        }
    }))
    .await?;
    match gone.iter().find(|&&node| discovery.replication.is_up(node)) {
        Some(node) => Err(running(node.0, "it has just come up")),
        None => Ok(()),
    }
}

/// A node that answers with another incarnation has lost its folder, and so may be given up.
async fn silent_to_peers(discovery: &Discovery, node: u32, contact: &Contact) -> Result<(), Error> {
    let addresses = discovery.addresses_of(node, contact);
    try_join_all(addresses.iter().map(
        async |address| match discovery.dialer.probe(address).await {
            Some(answer) if answer.incarnation == contact.incarnation => {
                Err(running(node, &format!("it answers at {address}")))
            }
            _ => Ok(()),
        },
    ))
    .await
    .map(drop)
}

async fn silent_to_clients(
    discovery: &Discovery,
    catalog: &Catalog,
    node: u32,
) -> Result<(), Error> {
    let record = catalog.state.read().nodes.get(&NodeId(node)).cloned();
    let Some(address) = record.map(|it| it.address) else {
        return Ok(());
    };
    ensure_not_frozen(node, &address).await?;
    let name = health_name(discovery.metadata.cluster_id(), NodeId(node));
    // The metadata does not say whether that listener has TLS.
    let attempts = [false, true].map(|tls| discovery.dialer.knows_service(&address, tls, &name));
    match join_all(attempts).await.contains(&true) {
        true => Err(running(node, &format!("it answers clients at {address}"))),
        false => Ok(()),
    }
}

async fn unseen_by(
    discovery: &Discovery,
    survivor: u32,
    contact: &Contact,
    gone: &BTreeSet<NodeId>,
) -> Result<(), Error> {
    let addresses = discovery.addresses_of(survivor, contact);
    let address = addresses.first().map_or("", String::as_str);
    let answer = discovery.dialer.probe(address).await;
    let answer = answer.ok_or_else(|| {
        Error::unavailable(format!(
            "node {survivor} has not said which nodes it can reach, so nothing was given up; try again"
        ))
    })?;
    match answer.up.iter().find(|&&it| gone.contains(&NodeId(it))) {
        Some(&node) => Err(running(node, &format!("node {survivor} can reach it"))),
        None => Ok(()),
    }
}

/// Fails if a node's address for clients takes connections and is silent. The kernel does that for a frozen process,
/// which may go on at any moment with all its records.
pub async fn ensure_not_frozen(node: u32, address: &str) -> Result<(), Error> {
    let Ok(Ok(mut socket)) = timeout(ANSWER_TIMEOUT, TcpStream::connect(address)).await else {
        return Ok(());
    };
    let reaction = async { socket.write_all(PROBE).await.and(socket.read_u8().await) };
    timeout(ANSWER_TIMEOUT, reaction).await.map(drop).map_err(|_| {
        Error::invalid(format!(
            "node {node} seems frozen and not gone, because {address} takes connections and is silent, so nothing was given up; resume or restart that node, and the cluster goes on with no loss. If its data is gone for good, end its process first"
        ))
    })
}
