//! Puts a node together from its parts, and takes it apart again in order.

use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::future::join_all;
use futures_util::{FutureExt, TryStreamExt};
use millrace_broker::{Budget, LOGIN_TIMEOUT, Supervisor};
use millrace_cluster::{Cluster, ClusterSettings, OpenReplica, Refill, Replicated};
use millrace_coordinator::ShardReplica;
use millrace_http::HttpSettings;
use millrace_partition::{PartitionReplica, Transfers, reclaim};
use millrace_replication::{Replication, StateMachine};
use millrace_security::{Membership, Purpose};
use millrace_store::{OsFileSystem, Scrubber, Store, StoreError, StoreSettings, make_private};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::config::Config;
use crate::connection::Connection;
use crate::listeners::Listeners;
use crate::open_files::OpenFiles;
use crate::slots::Slots;
use crate::{certificates, idle};

/// On stopping, how long writes in flight may take, and then how long their answers may take to go out.
const LAST_WRITES: Duration = Duration::from_secs(1);
const LAST_ANSWERS: Duration = Duration::from_millis(100);
/// The memory budget for unfinished requests holds two of the largest, and at least this much.
const MIN_ARRIVING_BYTES: usize = 128 << 20;

/// sled has failed before the node served anything. A second such failure in a row is the disk's fault.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct FailedOpening(StoreError);

/// Whether a running node has failed in a way that opening its folder afresh puts right.
pub fn needs_reopening(failure: &anyhow::Error) -> bool {
    failure
        .downcast_ref()
        .is_some_and(StoreError::needs_reopening)
}

/// Runs until `stop` resolves or the node cannot go on. Drop the runtime afterwards, to end the node's last tasks.
///
/// `observe_memory` is told now and then how many bytes the clients' requests and responses take.
pub async fn run(
    config: Config,
    stop: impl Future<Output = ()>,
    observe_memory: impl FnMut(usize) + Send + 'static,
) -> anyhow::Result<()> {
    let files = OpenFiles::reserve(&config)?;
    let tls = config.security.load_tls()?;
    let gate = config.security.gate(tls.as_ref());
    // Before the folder is opened, which may take long, and may create it.
    let Listeners {
        clients,
        peers,
        http,
        kafka: kafka_listeners,
        kafka_addresses,
    } = Listeners::bind(&config, tls.as_ref(), &gate).await?;
    let dir = config.data_dir.clone();
    let node = config.node;
    let settings = StoreSettings {
        max_shrinking_files: files.shrinking as usize,
        ..config.store.clone()
    };
    let opened = spawn_blocking(move || {
        make_private(&dir);
        Store::open(Arc::new(OsFileSystem), &dir, node, settings)
    });
    let refusal = |error| refusal(error, &config.data_dir);
    let store = opened.await?.map_err(refusal)?;
    let replication = Replication::new(store.clone(), config.replication.clone(), gate.clone())?;
    crate::health::declare(&config, replication.peers().health());
    let peer_address = match config.peer_address() {
        any_port if any_port.ends_with(":0") => peers.address.to_string(),
        given => given.into(),
    };
    let address = advertised(&config, clients.address);
    let tls_hosts = certificates::hosts(&config, &address, &kafka_addresses);
    let own = [&address, &peer_address]
        .into_iter()
        .chain(&config.http_listen);
    let own = own.filter_map(|it| Some(it.rsplit_once(':')?.0.to_owned()));
    let http_settings = HttpSettings {
        hosts: own.chain(config.http_hosts).collect(),
    };
    let settings = ClusterSettings {
        address,
        logins: config.security.logins(),
        peers: config
            .peers
            .unwrap_or_else(|| [(node, peer_address.clone())].into()),
        join: config.join,
        peer_address,
        rack: config.rack,
        max_stale_reads: config.max_stale_reads,
        max_moves: config.max_moves as usize,
        return_after: config.replication.return_after,
        kafka_addresses,
        max_topic_partitions: config.max_topic_partitions,
        max_cluster_partitions: config.max_cluster_partitions,
    };
    let peer_connections = Slots::new(files.peers);
    let client_connections = Slots::new(files.clients);
    let watched = client_connections.clone();
    let reporter = replication.clone();
    let cluster = Cluster::open(store.clone(), replication.clone(), settings).await;
    let cluster = cluster.map_err(|error| {
        let failure = store.failed().now_or_never();
        failure.map_or_else(|| error.into(), refusal)
    })?;
    let member = Arc::downgrade(&cluster);
    gate.consult(move || {
        member
            .upgrade()
            .map_or_else(Membership::default, |it| it.membership())
    });
    let supervisor = Supervisor::new(cluster.clone(), store.clone(), config.broker);
    let broker = supervisor.broker();
    tracing::info!(
        "node {node} listens for clients on {} and for peers on {}",
        clients.address,
        peers.address
    );

    let closing = CancellationToken::new();
    let max_arriving = MIN_ARRIVING_BYTES.max(2 * config.max_request_bytes);
    let budget = Budget::new(config.fetch_buffer_bytes, max_arriving);
    let within_budget = {
        let budget = budget.clone();
        move |connection: Connection| connection.within(&budget)
    };
    let kafka = kafka_listeners.into_iter().map(|(socket, listener)| {
        let connections = socket.connections(client_connections.clone());
        let connections = connections
            .map_ok(within_budget.clone())
            .map_ok(|it| (it.ends, it.caller.clone(), it));
        millrace_kafka::serve(
            broker.clone(),
            config.kafka.clone(),
            listener,
            connections,
            closing.clone(),
        )
    });
    let kafka = join_all(kafka);
    let login_timeout = broker.authenticator.needs_login().then_some(LOGIN_TIMEOUT);
    let grpc_budget = budget.clone();
    let grpc = millrace_grpc::serve(
        broker.clone(),
        clients
            .connections(client_connections)
            .map_ok(move |it| it.with_http2_within(&grpc_budget))
            .map_ok(move |it| it.expecting_login(login_timeout)),
        config.max_request_bytes,
        closing.clone(),
    );
    let front = async { tokio::try_join!(grpc, async { Ok(kafka.await) }).map(drop) };
    let mut front = AbortOnDropHandle::new(tokio::spawn(front));
    let mut parts = JoinSet::new();
    parts.spawn(async move {
        match crate::health::watch_connections(watched, reporter.peers().health()).await {}
    });
    parts.spawn(async move { match budget.keep(observe_memory).await {} });
    if let Some(http) = http {
        let connections = http.connections(Slots::shared_out(files.http));
        let connections = connections
            .map_ok(within_budget)
            .map_ok(|it| (it.caller.clone(), it));
        let serving = millrace_http::serve(broker.clone(), http_settings, connections);
        parts.spawn(serving.map(Ok));
    }
    if let Some(tls) = &tls {
        let watching = certificates::watch(tls.clone(), tls_hosts, replication.clone());
        parts.spawn(async move { match watching.await {} });
    }
    // Its list of members would pass for a later one, and the nodes of its former cluster would take themselves for removed.
    if !config.store.can_be_refilled && store.set_aside().is_to_be_alone()? {
        drop(peers);
        tracing::warn!(
            "node {node} answers no peer while a damaged-* folder has the file `alone`; before you add nodes, delete that file and restart this one"
        );
    } else {
        parts.spawn(crate::peers::serve(
            peers.connections(peer_connections),
            cluster.peer_routes(),
            replication.clone(),
        ));
    }
    let open_replica = replica_opener(
        store.clone(),
        Transfers::new(&replication, config.catch_up_bytes_per_second),
    );
    let refill = Refill::new(cluster.metadata.clone(), millrace_broker::resumption);
    parts.spawn(async move { match refill.run().await {} });
    let mut membership =
        AbortOnDropHandle::new(tokio::spawn(async move { cluster.run(open_replica).await }));
    for controller in supervisor.controllers() {
        parts.spawn(async move { match controller.await {} });
    }
    let reclaiming = reclaim(
        store.clone(),
        replication.clone(),
        config.reclaim_bytes_per_second,
    );
    parts.spawn(async move { match reclaiming.await {} });
    let scrubbing = Scrubber::new(store.clone(), config.scrub_bytes_per_second).run();
    parts.spawn(async move { match scrubbing.await {} });
    let mut stop = pin!(stop);
    let is_removed = tokio::select! {
        biased;
        failure = store.failed() => return Err(failure.into()),
        Some(ended) = parts.join_next() => return ended?.and(Err(anyhow!("a listener closed"))),
        ended = &mut front => return Err(anyhow!("the client listener closed: {ended:?}")),
        removed = &mut membership => {
            removed??;
            tracing::warn!("node {node} is no longer a member of the cluster; to add it again, start it with --join and a new, empty data folder");
            true
        }
        () = &mut stop => false,
    };

    tracing::info!("node {node} is stopping");
    replication.retire().await;
    drop(timeout(LAST_WRITES, supervisor.stop_writes()).await);
    closing.cancel();
    drop(timeout(LAST_ANSWERS, front).await);
    membership.abort();
    parts.shutdown().await;
    replication.stop().await;
    match spawn_blocking(move || store.close()).await? {
        // The folder is of no more use, and a failure would only have a supervisor start the node again.
        Err(failure) if is_removed => tracing::warn!("the last checkpoint has failed: {failure}"),
        closed => closed?,
    }
    if is_removed && config.idles_after_decommission {
        let entrance = config.security.entrance(Purpose::Http, tls.as_ref());
        idle::run(config.http_listen.zip(Some(entrance)), stop).await?;
    }
    Ok(())
}

/// Why a folder cannot be opened, with what to do about it.
fn refusal(error: StoreError, dir: &Path) -> anyhow::Error {
    match error {
        StoreError::Index { .. } => FailedOpening(error).into(),
        _ if error.is_journal_damage() => anyhow!(
            "{error}; start this node with --join to have it refilled from its cluster. If it has none, restore a backup, or to salvage what is intact, create the empty file {} and start it again",
            dir.join("alone").display()
        ),
        _ if error.is_damage() => anyhow!(
            "{error}; start this node with --join to have it refilled from its cluster, or if it has none, restore a backup"
        ),
        // As text, so that what a running node starts again for is final here.
        _ => anyhow!("{error}"),
    }
}

/// A node that listens on every interface gives clients the host by which its peers know it.
fn advertised(config: &Config, bound: SocketAddr) -> String {
    config.advertise.clone().unwrap_or_else(|| {
        let given = match config.known_host() {
            _ if !bound.ip().is_unspecified() => &config.listen,
            Some(address) => address,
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
