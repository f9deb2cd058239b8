//! The admin client, and its calls on topics. Its other calls are in `groups`, `transactions`, `cluster` and `access`.

mod access;
mod cluster;
mod groups;
mod transactions;
mod types;

use std::sync::Arc;

use millrace_proto::v1;
use tokio::time::{Instant, sleep, timeout_at};

pub use self::access::{Grant, Resource, Right};
pub use self::groups::{Group, GroupDescription, GroupMember, GroupProgress, GroupState};
pub use self::transactions::{
    Holdup, TransactionDescription, TransactionState, TransactionSummary,
};
pub use self::types::{
    ClusterStatus, ConfigChange, CreatedTopic, NewTopic, NodeStatus, PartitionDescription, Topic,
    TopicDescription,
};
use crate::node::Node;
use crate::pool::{NodePool, retry_pause};
use crate::routes::Routes;
use crate::{Error, ErrorCode, Offset, PartitionOffset, StartAt};

/// What a change is made to.
#[derive(Clone, Copy)]
enum Subject<'a> {
    Topic(&'a str),
    Group(&'a str),
    Transaction(&'a str),
    Cluster,
}

/// Manages topics, groups, transactions, nodes and users.
///
/// Every call is retried, on any node, until the client's timeout. A change is visible through every live node once
/// it has succeeded. If one fails, [`Error::outcome_unknown`] says whether it may have been made.
#[derive(Clone, Debug)]
pub struct Admin {
    pool: NodePool,
}

impl Admin {
    pub(crate) fn new(pool: NodePool) -> Self {
        Self { pool }
    }

    /// Creates a topic, and returns once it can be written.
    ///
    /// If an attempt's answer is lost and the next attempt finds the topic, this call counts as having created it.
    pub async fn create_topic(&self, topic: NewTopic) -> Result<CreatedTopic, Error> {
        let NewTopic(request) = &topic;
        let change = self.change(Subject::Topic(&request.name), |node, in_doubt| async move {
            let mut request = request.clone();
            request.if_not_exists |= in_doubt;
            let response = node.answer(node.topics().create_topic(request).await)?;
            Ok(CreatedTopic {
                topic: Topic::from_node(response.topic)?,
                created: response.created || in_doubt,
            })
        });
        change.await
    }

    /// Every topic, in order of name.
    pub async fn list_topics(&self) -> Result<Vec<Topic>, Error> {
        let topics = self.pool.ask_pages(|node, page_token| async move {
            let request = v1::ListTopicsRequest { page_token };
            let page = node.answer(node.topics().list_topics(request).await)?;
            Ok((page.topics, page.next_page_token))
        });
        let topics = topics.await?.into_iter().map(Some);
        topics.map(Topic::from_node).collect()
    }

    /// A topic's settings, and each partition's leader, replicas and offsets.
    pub async fn describe_topic(&self, name: &str) -> Result<TopicDescription, Error> {
        let response = self.pool.ask(|node| async move {
            let request = v1::DescribeTopicRequest { name: name.into() };
            node.answer(node.topics().describe_topic(request).await)
        });
        let response = response.await?;
        let partitions = response.partitions.into_iter();
        Ok(TopicDescription {
            topic: Topic::from_node(response.topic)?,
            partitions: partitions.map(PartitionDescription::from_node).collect(),
        })
    }

    /// Changes a topic's settings, all or none.
    pub async fn alter_topic(&self, name: &str, change: ConfigChange) -> Result<Topic, Error> {
        let request = &v1::AlterTopicRequest {
            name: name.into(),
            ..change.0
        };
        let change = self.change(Subject::Topic(name), |node, _| async move {
            node.answer(node.topics().alter_topic(request.clone()).await)
        });
        Topic::from_node(change.await?.topic)
    }

    /// Has `partition_count` partitions take a topic's writes. Groups get each key's records in order through it.
    ///
    /// Removed partitions stay readable until retention empties them. It refuses a compacted topic, and to shrink a topic
    /// that a Kafka client has written to in the last day. After [`ErrorCode::ResizeUndone`] the topic is as it was.
    pub async fn resize_topic(&self, name: &str, partition_count: u32) -> Result<Topic, Error> {
        self.resize(name, partition_count, false).await
    }

    /// Like [`resize_topic`](Self::resize_topic), but it shrinks despite Kafka writers, and grows a compacted topic.
    pub async fn force_resize_topic(
        &self,
        name: &str,
        partition_count: u32,
    ) -> Result<Topic, Error> {
        self.resize(name, partition_count, true).await
    }

    async fn resize(&self, name: &str, partition_count: u32, force: bool) -> Result<Topic, Error> {
        let change = self.change(Subject::Topic(name), |node, _| async move {
            let request = v1::ResizeTopicRequest {
                name: name.into(),
                partition_count,
                force,
            };
            node.answer(node.topics().resize_topic(request).await)
        });
        Topic::from_node(change.await?.topic)
    }

    /// Removes a partition's records before an offset, for good, and returns the first offset left.
    pub async fn trim_topic(
        &self,
        name: &str,
        partition: u32,
        before: Offset,
    ) -> Result<Offset, Error> {
        let request = &v1::TrimTopicRequest {
            name: name.into(),
            partition,
            before,
            topic_id: Routes::fetch(&self.pool, name).await?.topic.id,
        };
        let change = self.change(Subject::Topic(name), |node, _| async move {
            node.answer(node.topics().trim_topic(request.clone()).await)
        });
        Ok(change.await?.start_offset)
    }

    /// Gives up the damaged records from `offset` on that no replica has intact, and returns their offsets.
    ///
    /// It gives up nothing if the record at `offset` can be read, and fails while a replica that may have it is down.
    pub async fn discard_damaged(
        &self,
        name: &str,
        partition: u32,
        offset: Offset,
    ) -> Result<std::ops::Range<Offset>, Error> {
        let request = &v1::DiscardDamagedRequest {
            name: name.into(),
            partition,
            offset,
            topic_id: Routes::fetch(&self.pool, name).await?.topic.id,
        };
        let change = self.change(Subject::Topic(name), |node, _| async move {
            node.answer(node.topics().discard_damaged(request.clone()).await)
        });
        change.await.map(|it| it.start_offset..it.end_offset)
    }

    /// Deletes a topic and its records. A retry never deletes a later topic of the same name.
    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        let request = &v1::DeleteTopicRequest {
            name: name.into(),
            topic_id: Routes::fetch(&self.pool, name).await?.topic.id,
        };
        let change = self.change(Subject::Topic(name), |node, in_doubt| async move {
            match node.answer(node.topics().delete_topic(request.clone()).await) {
                Err(error) if in_doubt && error.code() == ErrorCode::TopicNotFound => Ok(()),
                answer => answer.map(drop),
            }
        });
        change.await
    }

    /// The offset of `place` in each of a topic's partitions, in order. It fails if any partition stays leaderless.
    pub async fn list_offsets(
        &self,
        topic: &str,
        place: StartAt,
    ) -> Result<Vec<PartitionOffset>, Error> {
        let routes = Routes::fetch(&self.pool, topic).await?;
        let partitions = (0..routes.partition_count()).collect();
        routes.find_offsets(&self.pool, partitions, place).await
    }

    /// The offset of `place` in one partition, whatever the state of the others.
    pub async fn find_offset(
        &self,
        topic: &str,
        partition: u32,
        place: StartAt,
    ) -> Result<PartitionOffset, Error> {
        let routes = Routes::fetch(&self.pool, topic).await?;
        routes.check_partition(partition)?;
        let found = routes.find_offsets(&self.pool, vec![partition], place);
        Ok(found.await?[0])
    }

    /// Makes a change through one node at a time. `call` is told whether an earlier attempt may have made it.
    async fn change<T, F>(
        &self,
        subject: Subject<'_>,
        call: impl Fn(Arc<Node>, bool) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let timeout = self.pool.timeout;
        let deadline = Instant::now() + timeout;
        let mut node = self.live_node(subject).await?;
        let mut failure = None;
        let mut in_doubt = false;
        loop {
            let answer = timeout_at(deadline, call(node.clone(), in_doubt)).await;
            let error = match answer {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(error)) => error,
                Err(_) => {
                    let subject = match subject {
                        Subject::Topic(name) => format!("topic {name:?}"),
                        Subject::Group(name) => format!("group {name:?}"),
                        Subject::Transaction(id) => format!("transactional id {id:?}"),
                        Subject::Cluster => "the cluster".into(),
                    };
                    let message = format!(
                        "the change to {subject} was not confirmed; see `millrace cluster status`"
                    );
                    let silence = Error::retriable(ErrorCode::NotConfirmed, message);
                    return Err(failure.unwrap_or(silence).with_doubt(true).after(timeout));
                }
            };
            in_doubt |= error.outcome_unknown();
            if !error.is_retriable() {
                return Err(error.with_doubt(in_doubt));
            }
            let error = error.or_earlier(failure);
            self.pool.demote(&node);
            let next = timeout_at(deadline, async {
                sleep(retry_pause()).await;
                self.live_node(subject).await
            });
            let Ok(Ok(next)) = next.await else {
                return Err(error.with_doubt(in_doubt).after(timeout));
            };
            (node, failure) = (next, Some(error));
        }
    }

    /// A node that has just answered. Sending a change to a dead or frozen node would leave its outcome unknown.
    async fn live_node(&self, subject: Subject<'_>) -> Result<Arc<Node>, Error> {
        let pool = &self.pool;
        let probe = pool.ask(|node| async move {
            let answer = match subject {
                Subject::Topic(name) => Routes::ask(pool, node.clone(), name).await.map(drop),
                Subject::Group(name) => node.group_offsets(name).await.map(drop),
                Subject::Transaction(id) => node.describe_transaction(id).await.map(drop),
                Subject::Cluster => node.cluster_status().await.map(drop),
            };
            match answer {
                Err(error) if error.is_retriable() => Err(error),
                _ => Ok(node),
            }
        });
        probe.await
    }
}
