//! Puts a node together from its parts, and takes it apart again in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use millrace_broker::Broker;
use millrace_cluster::{Cluster, ClusterSettings, OpenReplica, Replicated};
use millrace_coordinator::ShardReplica;
use millrace_partition::{PartitionReplica, Transfers};
use millrace_replication::{Replication, StateMachine};
use millrace_store::{OsFileSystem, Store};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Config;
use super::listener::{Listener, open_file_limit};

/// On stopping, how long writes in flight may take, and then how long their answers may take to go out.
const LAST_WRITES: Duration = Duration::from_secs(1);
const LAST_ANSWERS: Duration = Duration::from_millis(100);
/// Connections to the peer address: a node needs four, and a few more while it reconnects.
const CONNECTIONS_PER_PEER: u64 = 32;

/// Runs until `stop` resolves or the node cannot go on.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    for name in &config.ignored {
        tracing::warn!("{name} has no effect: this release serves gRPC alone");
    }
    // Before the folder is opened, which may take long, and may create it.
    let clients = Listener::bind(&config.listen, "--listen").await?;
    let peers = Listener::bind(&config.peer_listen, "--peer-listen").await?;
    let (dir, node, settings) = (config.data_dir.clone(), config.node, config.store.clone());
    let store =
        spawn_blocking(move || Store::open(Arc::new(OsFileSystem), &dir, node, settings)).await??;
    let replication = Replication::new(store.clone(), config.replication.clone());
    let settings = ClusterSettings {
        address: advertised(&config, clients.address),
        peers: config
            .peers
            .unwrap_or_else(|| [(node, peers.address.to_string())].into()),
        max_topic_partitions: config.max_topic_partitions,
        max_cluster_partitions: config.max_cluster_partitions,
    };
    let peer_connections = CONNECTIONS_PER_PEER * settings.peers.len() as u64;
    let client_connections = (open_file_limit() / 2).min(config.max_connections.into());
    let cluster = Cluster::open(store.clone(), replication.clone(), settings).await?;
    let broker = Broker::new(cluster.clone(), store.clone(), config.broker);
    tracing::info!(
        "node {node} listens for clients on {} and for peers on {}",
        clients.address,
        peers.address
    );

    let closing = CancellationToken::new();
    let front = millrace_grpc::serve(
        broker.clone(),
        clients.connections(client_connections),
        config.max_request_bytes,
        closing.clone(),
    );
    let mut front = AbortOnDropHandle::new(tokio::spawn(front));
    let mut parts = JoinSet::new();
    let peer_server = millrace_replication::server().add_routes(cluster.peer_routes());
    parts.spawn(async move {
        anyhow::Ok(
            peer_server
                .serve_with_incoming(peers.connections(peer_connections))
                .await?,
        )
    });
    let open_replica = replica_opener(
        store.clone(),
        Transfers::new(config.catch_up_bytes_per_second),
    );
    parts.spawn(async move { match cluster.run(open_replica).await? {} });
    let keeper = broker.clone();
    parts.spawn(async move { match keeper.keep_groups().await? {} });
    tokio::select! {
        biased;
        failure = store.failed() => return Err(failure.into()),
        Some(ended) = parts.join_next() => return ended?.and(Err(anyhow!("the peer listener closed"))),
        ended = &mut front => return Err(anyhow!("the client listener closed: {ended:?}")),
        () = stop => {}
    }

    tracing::info!("node {node} is stopping");
    replication.retire().await;
    drop(timeout(LAST_WRITES, broker.stop_writes()).await);
    closing.cancel();
    drop(timeout(LAST_ANSWERS, front).await);
    parts.shutdown().await;
    replication.stop().await;
    Ok(spawn_blocking(move || store.close()).await??)
}

/// A node that listens on every interface gives clients the host by which its peers know it.
fn advertised(config: &Config, bound: SocketAddr) -> String {
    config.advertise.clone().unwrap_or_else(|| {
        let given = match &config.peers {
            _ if !bound.ip().is_unspecified() => &config.listen,
            Some(peers) => &peers[&config.node],
            None => "localhost:",
        };
        format!(
            "{}:{}",
            given.rsplit_once(':').map_or(given, |(host, _)| host),
            bound.port()
        )
    })
}

fn replica_opener(store: Arc<Store>, transfers: Transfers) -> OpenReplica {
    let transfers = Arc::new(transfers);
    Box::new(move |kind, id| match kind {
        Replicated::Partition => {
            let opening = PartitionReplica::open(store.clone(), id, transfers.clone());
            Box::pin(async { Ok(Arc::new(opening.await?) as Arc<dyn StateMachine>) })
        }
        Replicated::Shard => {
            Box::pin(async { Ok(Arc::new(ShardReplica::default()) as Arc<dyn StateMachine>) })
        }
    })
}
