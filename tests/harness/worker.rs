//! Consumers of the Rust client that run by themselves, and what their group looks like from outside.

use std::sync::Arc;

use millrace_client::{
    Client, CloseError, Consumer, ConsumerOptions, Event, GroupDescription, GroupState,
    StoredRecord, TopicPartition,
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{Cluster, DEADLINE, eventually, require, within_deadline};

/// The group of the tests that need only one.
pub const GROUP: &str = "workers";

/// Options under which only a broken stream or a close can move partitions, and only those commit.
pub fn patient() -> ConsumerOptions {
    ConsumerOptions::default()
        .session_timeout(DEADLINE * 10)
        .commit_interval(DEADLINE * 10)
        .close_timeout(DEADLINE)
}

/// A partition of the topic `log`.
pub fn log(partition: u32) -> TopicPartition {
    TopicPartition::new("log", partition)
}

/// A record's value, which is a number.
pub fn number(record: &StoredRecord) -> u32 {
    let value = record.value.as_deref().unwrap();
    str::from_utf8(value).unwrap().parse().unwrap()
}

pub async fn next_event(consumer: &mut Consumer) -> Event {
    let event = within_deadline("there is an event", consumer.next_event());
    event.await.unwrap()
}

pub async fn next_number(consumer: &mut Consumer) -> u32 {
    let record = within_deadline("there is a record", consumer.next());
    number(&record.await.unwrap())
}

/// A consumer that notes every event. Any error fails the test.
pub struct Worker {
    events: Arc<Mutex<Vec<Event>>>,
    stop: CancellationToken,
    task: AbortOnDropHandle<Result<(), CloseError>>,
}

impl Worker {
    pub async fn join(
        client: &Client,
        group: &str,
        topics: &[&str],
        options: ConsumerOptions,
    ) -> Self {
        let joining = client.consumer(group, topics.iter().copied(), options);
        let mut consumer = joining.await.unwrap();
        let (events, stop) = (Arc::<Mutex<Vec<_>>>::default(), CancellationToken::new());
        let (noted, stopped) = (events.clone(), stop.clone());
        let task = tokio::spawn(async move {
            while let Some(event) = stopped.run_until_cancelled(consumer.next_event()).await {
                noted.lock().push(event.unwrap());
                tokio::task::consume_budget().await;
            }
            consumer.close().await
        });
        Self {
            events,
            stop,
            task: AbortOnDropHandle::new(task),
        }
    }

    pub fn records(&self) -> Vec<StoredRecord> {
        let records = self.events().into_iter().filter_map(|event| match event {
            Event::Record(record) => Some(record),
            _ => None,
        });
        records.collect()
    }

    /// The values that it has read, sorted.
    pub fn numbers(&self) -> Vec<u32> {
        let mut numbers: Vec<_> = self.records().iter().map(number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Its events other than records.
    pub fn changes(&self) -> Vec<Event> {
        let mut events = self.events();
        events.retain(|event| !matches!(event, Event::Record(_)));
        events
    }

    /// Closes it, and returns its records.
    pub async fn close(mut self) -> Vec<StoredRecord> {
        self.stop.cancel();
        let closed = within_deadline("the consumer closes", &mut self.task).await;
        closed.unwrap().unwrap();
        self.records()
    }

    fn events(&self) -> Vec<Event> {
        assert!(
            self.stop.is_cancelled() || !self.task.is_finished(),
            "the worker has failed"
        );
        self.events.lock().clone()
    }
}

/// Waits until the workers have read `count` records between them, and returns the values, sorted.
pub async fn read_by(workers: &[Worker], count: usize) -> Vec<u32> {
    eventually(&format!("{count} records are read"), async || {
        let mut numbers: Vec<_> = workers.iter().flat_map(Worker::numbers).collect();
        numbers.sort_unstable();
        require(numbers, |numbers| numbers.len() >= count)
    })
    .await
}

/// The partitions of each member, in the order in which they joined.
pub fn shares(group: &GroupDescription) -> Vec<Vec<u32>> {
    let members = group.members.iter();
    let share = |partitions: &[TopicPartition]| partitions.iter().map(|it| it.partition).collect();
    members.map(|member| share(&member.partitions)).collect()
}

impl Cluster {
    /// Three nodes with the topic `log`.
    pub async fn with_log(partitions: u32) -> Self {
        let cluster = Self::start(3).await;
        cluster.api(1).create("log", partitions).await;
        cluster
    }

    /// A member of [`GROUP`] that reads `log`, for the test to drive.
    pub async fn consumer(&self, options: ConsumerOptions) -> Consumer {
        self.client()
            .consumer(GROUP, ["log"], options)
            .await
            .unwrap()
    }

    /// A member of [`GROUP`] that reads `log` by itself.
    pub async fn worker(&self) -> Worker {
        Worker::join(&self.client(), GROUP, &["log"], patient()).await
    }

    /// The only members of [`GROUP`], once they have settled.
    pub async fn workers(&self, count: usize) -> Vec<Worker> {
        let mut workers = Vec::new();
        for _ in 0..count {
            workers.push(self.worker().await);
        }
        self.settled(count).await;
        workers
    }

    /// Waits until [`GROUP`] meets `condition`.
    pub async fn group_when(
        &self,
        what: &str,
        condition: impl Fn(&GroupDescription) -> bool,
    ) -> GroupDescription {
        let admin = self.client().admin();
        eventually(what, async || {
            let described = admin.describe_group(GROUP).await;
            require(described.map_err(|error| error.to_string())?, &condition)
        })
        .await
    }

    /// Waits until [`GROUP`] has this many members, and no partition is moving.
    pub async fn settled(&self, members: usize) -> GroupDescription {
        self.group_when(&format!("{members} members have settled"), |it| {
            it.members.len() == members && it.group.state != GroupState::Rebalancing
        })
        .await
    }

    /// A group's offsets, as in "log-0=3 log-1=2".
    pub async fn committed(&self, group: &str) -> String {
        let offsets = self.client().admin().committed_offsets(group).await;
        let offsets = offsets
            .unwrap()
            .into_iter()
            .map(|(it, offset)| format!("{it}={offset}"));
        Vec::from_iter(offsets).join(" ")
    }

    /// Waits until [`GROUP`] has these offsets.
    pub async fn until_committed(&self, offsets: &str) {
        eventually(&format!("the offsets are {offsets}"), async || {
            require(self.committed(GROUP).await, |seen| seen == offsets)
        })
        .await;
    }
}
