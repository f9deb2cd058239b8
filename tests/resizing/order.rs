//! Each key's order, under load.

use std::time::Duration;

use millrace_client::ConsumerOptions;
use tokio::task::JoinSet;

use super::*;

pub const COMMIT_INTERVAL: Duration = Duration::from_millis(50);

/// Three writers and a group of three, on the topic `log`.
struct Busy {
    sequences: Sequences,
    writers: JoinSet<()>,
    members: JoinSet<()>,
}

impl Busy {
    async fn start(cluster: &Cluster) -> Self {
        cluster.api(1).create("log", 3).await;
        let (sequences, mut writers) = (
            Sequences::new("log", Duration::from_millis(5)),
            JoinSet::new(),
        );
        for name in ["a", "b"] {
            writers.spawn(sequences.clone().write_by_library(cluster.client(), name));
        }
        writers.spawn(sequences.clone().write_by_calls(
            cluster.ids().map(|id| cluster.api(id)).collect(),
            "c",
            DEADLINE / 2,
        ));
        let mut busy = Self {
            sequences,
            writers,
            members: JoinSet::new(),
        };
        busy.add_group(cluster, GROUP);
        busy
    }

    fn add_group(&mut self, cluster: &Cluster, group: &'static str) {
        let options: ConsumerOptions = patient().commit_interval(COMMIT_INTERVAL);
        for _ in 0..3 {
            self.members.spawn(self.sequences.process(
                cluster.client(),
                group,
                options.clone(),
                Duration::ZERO,
            ));
        }
    }

    /// Waits until every writer has had more acknowledged.
    async fn advance(&mut self) {
        let counts = || {
            let notes = self.sequences.notes.lock();
            ["a", "b", "c", "d"].map(|name| {
                notes
                    .acknowledged
                    .iter()
                    .filter(|it| it.0.starts_with(name))
                    .count()
            })
        };
        let (before, writers) = (counts(), self.writers.len());
        eventually("the writers get on", async || {
            assert!(
                self.writers.try_join_next().is_none(),
                "a writer has failed"
            );
            require(counts(), |now| {
                (0..writers).all(|it| now[it] > before[it] + 200)
            })
        })
        .await;
    }

    /// Stops the writers, and returns the flaws once the groups have had everything.
    async fn catch_up(&mut self) -> Vec<(Flaw, String)> {
        self.sequences.finish.cancel();
        within_deadline(
            "the writers finish",
            std::mem::take(&mut self.writers).join_all(),
        )
        .await;
        assert_eq!(self.sequences.notes.lock().failures, 0);
        let flaws = eventually("the groups have had everything", async || {
            assert!(
                self.members.try_join_next().is_none(),
                "a member has failed"
            );
            require(self.sequences.notes.lock().flaws(), |it| {
                !it.contains_key(&Flaw::Unprocessed)
            })
        });
        flaws.await.into_iter().collect()
    }
}

/// Returns the flaws, and how often a group had a record again.
async fn three_eight_two_five(planted_bug: &str) -> (Vec<(Flaw, String)>, usize) {
    let mut cluster = Cluster::unstarted(3).await;
    for id in cluster.ids() {
        cluster.launch_as(id, cluster.serve(id, &[]).env("PLANTED_BUG", planted_bug));
    }
    cluster.healthy().await;
    let mut busy = Busy::start(&cluster).await;
    busy.writers
        .spawn(busy.sequences.clone().write_by_stream(cluster.api(2), "d"));
    cluster.settled(3).await;
    busy.advance().await;
    for (node, count) in [(1, 8), (2, 2), (3, 5)] {
        assert_eq!(
            cluster
                .api(node)
                .resize("log", count)
                .await
                .unwrap()
                .partition_count,
            count
        );
        busy.advance().await;
    }
    busy.catch_up().await;
    busy.add_group(&cluster, "late");
    let flaws = busy.catch_up().await;
    let (ends, notes) = (
        cluster.api(1).end_offsets("log").await,
        busy.sequences.notes.lock(),
    );
    assert!(ends.len() == 8 && !ends.contains(&0), "{ends:?}");
    assert_eq!(ends.iter().sum::<u64>(), notes.acknowledged.len() as u64);
    (flaws, notes.repeats)
}

#[tokio::test]
async fn every_key_is_processed_in_order_and_once_from_three_partitions_to_eight_two_and_five() {
    assert_eq!(three_eight_two_five("").await, (Vec::new(), 0));
}

#[tokio::test]
#[cfg_attr(not(debug_assertions), ignore = "a release build has no planted bugs")]
async fn without_the_barrier_keys_are_processed_out_of_order() {
    let (flaws, _) = three_eight_two_five("no-barrier").await;
    assert!(
        flaws.iter().map(|it| it.0).eq([Flaw::OutOfOrder]),
        "{flaws:?}"
    );
}

/// Each node leads the metadata in some round, or is given that by the death of another.
#[tokio::test]
async fn a_resize_outlives_each_node_and_all_of_them() {
    let mut cluster = Cluster::start(3).await;
    let mut busy = Busy::start(&cluster).await;
    for (victims, count) in [(&[1][..], 7), (&[2], 2), (&[3], 9), (&[1, 2, 3], 4)] {
        busy.advance().await;
        let (admin, api) = (cluster.client().admin(), cluster.api(victims[0]));
        let killing = async {
            let has_begun = |it: &Vec<millrace_proto::v1::Topic>| {
                it[0].resizing_to == Some(count) || it[0].partition_count == count
            };
            while !has_begun(&api.list().await) {}
            victims.iter().for_each(|&id| cluster.kill(id));
            if victims.len() > 1 {
                cluster.launch_all().await;
            }
        };
        let (resized, ()) = within_deadline("it is resized", async {
            tokio::join!(admin.resize_topic("log", count), killing)
        })
        .await;
        assert_eq!(resized.unwrap().partition_count, count);
        if let [id] = *victims {
            cluster.bring_back(id).await;
        }
    }
    busy.advance().await;
    busy.catch_up().await;
    busy.add_group(&cluster, "late");
    assert_eq!(busy.catch_up().await, []);
}

#[tokio::test]
async fn a_rust_transaction_keeps_each_keys_order_across_a_resize_in_its_middle() {
    let cluster = Cluster::with_log(3).await;
    let mut producer = cluster
        .client()
        .transactional_producer("t", Default::default())
        .await
        .unwrap();
    let mut transaction = producer.begin().await.unwrap();
    for (first, count) in [(0, 5), (40, 2), (80, 2)] {
        for number in first..first + 40 {
            let record =
                millrace_client::Record::new(number.to_string()).key((number % 10).to_string());
            transaction.send("log", record).await.unwrap();
        }
        cluster.api(1).resize("log", count).await.unwrap();
    }
    transaction.commit().await.unwrap();

    let mut consumer = cluster
        .consumer(patient().commit_interval(COMMIT_INTERVAL))
        .await;
    let mut numbers = Vec::new();
    for _ in 0..120 {
        numbers.push(next_number(&mut consumer).await);
    }
    numbers.sort_by_key(|number| number % 10);
    assert_eq!(
        numbers,
        Vec::from_iter((0..10).flat_map(|key| (key..120).step_by(10)))
    );
}
