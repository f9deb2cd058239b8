//! Worker processes copy numbers from `log` to `out`, while they and the nodes are killed and frozen.

use std::io::Read;
use std::time::Duration;

use millrace_client::{
    Client, ConsumerOptions, ErrorCode, ProducerOptions, Record, TransactionOptions,
};
use rustix::process::Signal;
use tokio_util::sync::CancellationToken;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(2);

#[tokio::test]
#[ignore = "the test below runs it as a process"]
async fn worker() {
    let [Ok(servers), Ok(id)] = ["WORKER_SERVERS", "WORKER_ID"].map(std::env::var) else {
        return;
    };
    std::thread::spawn(|| std::process::exit(std::io::stdin().read(&mut [0]).map_or(1, |_| 0)));
    let client = Client::new(servers.split(',')).with_timeout(DEADLINE);
    let producer = client
        .transactional_producer(&id, TransactionOptions::default().timeout(TIMEOUT))
        .await
        .unwrap();
    let mut pipeline = client
        .pipeline(
            GROUP,
            ["log"],
            ConsumerOptions::default().session_timeout(TIMEOUT),
            producer,
        )
        .await
        .unwrap();
    loop {
        let (records, mut output) = match pipeline.next().await {
            Err(error) if error.code() != ErrorCode::ProducerFenced => continue,
            next => next.unwrap(),
        };
        for record in records {
            let value = record.value.unwrap();
            output
                .send("out", Record::new(value.clone()).key(value))
                .await
                .unwrap();
        }
        output.commit().await.unwrap();
    }
}

fn start_worker(cluster: &Cluster, id: &str) -> Process {
    own_test("transactions::pipeline::worker")
        .env("WORKER_SERVERS", cluster.servers())
        .env("WORKER_ID", id)
        .spawn()
}

async fn copied(cluster: &Cluster) -> u64 {
    cluster
        .client()
        .admin()
        .committed_offsets(GROUP)
        .await
        .unwrap()
        .into_values()
        .sum()
}

/// Waits until each partition has got on.
async fn advance(cluster: &Cluster) {
    let admin = cluster.client().admin();
    let before = admin.committed_offsets(GROUP).await.unwrap();
    eventually("more is copied", async || {
        let now = admin.committed_offsets(GROUP).await.unwrap();
        require(now, |now| {
            (0..3).all(|it| now.get(&log(it)) > before.get(&log(it)))
        })
    })
    .await;
}

/// Leaves a worker frozen in the middle of a transaction.
async fn catch(cluster: &Cluster, worker: &mut Process, id: &str) {
    let admin = cluster.client().admin();
    eventually("the worker is in a transaction", async || {
        worker.signal(Signal::STOP);
        let seen = admin
            .describe_transaction(id)
            .await
            .map_err(|error| error.to_string());
        let caught =
            seen.and_then(|it| require(it.transaction.state, |it| *it == TransactionState::Open));
        caught.inspect_err(|_| worker.signal(Signal::CONT))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_input_has_its_output_exactly_once_while_workers_and_leaders_are_killed_and_frozen() {
    let mut cluster = Cluster::with_log(3).await;
    cluster.api(1).create("out", 3).await;
    let (client, stop) = (cluster.client(), CancellationToken::new());
    let (admin, producer, stopped) = (
        client.admin(),
        client
            .producer("log", ProducerOptions::default())
            .await
            .unwrap(),
        stop.clone(),
    );
    let feeder = tokio::spawn(async move {
        let (mut count, mut ticks) = (0u32, tokio::time::interval(Duration::from_millis(5)));
        while stopped.run_until_cancelled(ticks.tick()).await.is_some() {
            producer
                .send_to(count % 3, Record::new(count.to_string()))
                .await
                .unwrap();
            count += 1;
        }
        producer.close().await.map(|()| count).unwrap()
    });
    let mut workers = ["first", "second"].map(|id| start_worker(&cluster, id));
    advance(&cluster).await;

    catch(&cluster, &mut workers[0], "first").await;
    workers[0] = start_worker(&cluster, "first");
    advance(&cluster).await;
    catch(&cluster, &mut workers[1], "second").await;
    advance(&cluster).await;
    workers[1].signal(Signal::CONT);
    advance(&cluster).await;

    for (role, is_killed) in (0..3).flat_map(|role| [(role, true), (role, false)]) {
        let node = match role {
            0 => cluster.api(1).leader("out").await,
            1 => {
                admin
                    .describe_transaction("first")
                    .await
                    .unwrap()
                    .coordinator
            }
            _ => admin.describe_group(GROUP).await.unwrap().coordinator,
        };
        cluster.node(node).signal(if is_killed {
            Signal::KILL
        } else {
            Signal::STOP
        });
        advance(&cluster).await;
        match is_killed {
            true => {
                cluster.node(node).ends().await;
                cluster.launch(node);
            }
            false => cluster.node(node).signal(Signal::CONT),
        }
        cluster.healthy().await;
    }

    stop.cancel();
    let count = feeder.await.unwrap();
    eventually("all is copied", async || {
        require(copied(&cluster).await, |&it| it == u64::from(count))
    })
    .await;
    assert!(workers.iter_mut().all(Process::is_running));
    eventually("every transaction is finished", async || {
        require(admin.list_transactions(false).await.unwrap(), Vec::is_empty)
    })
    .await;
    let printed = cluster.printed("consume out --until-end").await;
    let mut numbers = Vec::from_iter(printed.lines().map(|line| line.parse::<u32>().unwrap()));
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..count));
}
