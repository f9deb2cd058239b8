//! Tries every way into a node as nobody, as a user who lacks a right or is denied it, and as one who has just what is needed.

use std::collections::BTreeSet;

use futures_util::future::LocalBoxFuture;
use millrace_client::{
    Grant, NewTopic, Record, Resource, Right, TopicPartition, TransactionOptions,
};

use super::{Locked, grants, group, topic};
use crate::harness::{Cluster, DEADLINE};

/// A topic with a record, and a group with an offset in it.
pub const TOPIC: &str = "seen";
pub const GROUP: &str = "known";
/// A topic and a group that are there to be changed, and a name that nothing has.
pub const SPARE: &str = "spare";
pub const NEW: &str = "new";
/// A transactional id with an open transaction in [`TOPIC`].
pub const OPEN: &str = "open";
const USER: &str = "walker";
/// Where the test's calls come from, and where they do not.
const HERE: &str = "127.0.0.0/8";
const ELSEWHERE: &str = "192.0.2.7";

#[derive(Debug, PartialEq)]
pub enum Outcome {
    NoLogin,
    /// Refused for want of a right, or a list that leaves the thing out.
    Denied,
    /// Carried out, or refused for what it asked.
    Passed,
}

pub enum Needs {
    Nothing,
    /// A login, and all of these.
    Rights(Vec<(Right, Resource)>),
    /// A login, and the right to write to any one topic.
    SomeWrite,
}

pub type Attempt =
    Box<dyn for<'a> Fn(&'a Cluster, Option<&'static str>) -> LocalBoxFuture<'a, Outcome>>;

pub struct Rule {
    pub name: String,
    pub needs: Needs,
    pub attempt: Attempt,
}

pub fn login() -> Needs {
    Needs::Rights(Vec::new())
}

pub fn on_topic(right: Right, name: &str) -> Needs {
    Needs::Rights(vec![(right, topic(name))])
}

pub fn on_group(right: Right, name: &str) -> Needs {
    Needs::Rights(vec![(right, group(name))])
}

/// `right` on a transactional id, and whatever `more` needs.
pub fn on_transaction(right: Right, id: &str, more: Needs) -> Needs {
    let Needs::Rights(more) = more else {
        panic!("only rights add up")
    };
    Needs::Rights([vec![(right, Resource::Transaction(id.into()))], more].concat())
}

pub fn on_cluster(right: Right) -> Needs {
    Needs::Rights(vec![(right, Resource::Cluster)])
}

/// `right` on the group, and `on_topic` on [`TOPIC`].
pub fn on_both(right: Right, name: &str, on_topic: Right) -> Needs {
    Needs::Rights(vec![(right, group(name)), (on_topic, topic(TOPIC))])
}

/// As near to a right as a user can come without having it.
fn near((lacked, on): &(Right, Resource)) -> Vec<(Right, Resource)> {
    let is_fit = |right: &Right| match (right, on) {
        (Right::Write | Right::Create | Right::Alter, Resource::Group(_))
        | (Right::Administer, _) => false,
        (_, Resource::Transaction(_)) => (*right, *lacked) == (Right::Describe, Right::Write),
        _ => right != lacked && *lacked != Right::Describe,
    };
    let others = Right::NAMED
        .iter()
        .map(|it| it.1)
        .filter(is_fit)
        .map(|right| (right, on.clone()));
    let elsewhere = match on {
        Resource::Topic(name) => [Resource::TopicPrefix(format!("{name}s")), group(name)],
        Resource::Group(name) => [Resource::GroupPrefix(format!("{name}s")), topic(name)],
        Resource::Transaction(id) => [Resource::TransactionPrefix(format!("{id}s")), group(id)],
        _ => [topic("*"), group("*")],
    };
    others
        .chain(elsewhere.map(|it| (Right::Administer, it)))
        .collect()
}

/// Sets of grants that come close to all of `needs`: each lacks one, has it for another host, or is denied it.
fn falling_short(needs: &[(Right, Resource)]) -> Vec<Vec<Grant>> {
    let mut sets = Vec::new();
    for lacked in needs {
        let others = Vec::from_iter(needs.iter().filter(|&it| it != lacked).cloned());
        let (right, on) = lacked.clone();
        let own = Grant::new(USER, right, on.clone());
        for more in [
            grants(USER, &near(lacked)),
            vec![own.clone().for_host(ELSEWHERE)],
            vec![own.clone(), own.clone().denied()],
            vec![
                own,
                Grant::new("*", Right::Administer, on)
                    .denied()
                    .for_host(HERE),
            ],
        ] {
            sets.push([grants(USER, &others), more].concat());
        }
    }
    sets
}

/// All of `needs` for this host, and denied for another.
fn just_enough(needs: &[(Right, Resource)]) -> Vec<Grant> {
    let both = |it: Grant| [it.clone().for_host(HERE), it.denied().for_host(ELSEWHERE)];
    grants(USER, needs).into_iter().flat_map(both).collect()
}

/// `offered` is every way in that the node has. Each must have a rule.
pub async fn walk(locked: &Locked, offered: BTreeSet<String>, rules: Vec<Rule>) {
    assert_eq!(
        BTreeSet::from_iter(rules.iter().map(|it| it.name.clone())),
        offered
    );
    let (admin, client) = (locked.admin(), locked.client_of(1, "admin"));
    locked.add_user(USER, &[]).await;
    for name in [TOPIC, SPARE] {
        admin
            .create_topic(NewTopic::new(name).partitions(1))
            .await
            .unwrap();
    }
    let producer = client.producer(TOPIC, Default::default()).await.unwrap();
    producer
        .send(Record::new("hello"))
        .await
        .unwrap()
        .await
        .unwrap();
    for name in [GROUP, SPARE] {
        admin
            .commit_offsets(name, [(TopicPartition::new(TOPIC, 0), 0)])
            .await
            .unwrap();
    }
    let options = TransactionOptions::default().timeout(10 * DEADLINE);
    let mut producer = client.transactional_producer(OPEN, options).await.unwrap();
    let mut transaction = producer.begin().await.unwrap();
    transaction.send(TOPIC, Record::new("open")).await.unwrap();
    transaction.flush().await.unwrap();
    for Rule {
        name,
        needs,
        attempt,
    } in rules
    {
        let as_nobody = attempt(&locked.cluster, None).await;
        let (lacking, enough) = match needs {
            Needs::Nothing => {
                assert_eq!(as_nobody, Outcome::Passed, "{name} as nobody");
                continue;
            }
            Needs::Rights(needs) => (falling_short(&needs), just_enough(&needs)),
            Needs::SomeWrite => {
                let write = [(Right::Write, topic(NEW))];
                let others = [(Right::Read, topic("*")), (Right::Administer, group("*"))];
                let mut lacking = falling_short(&write);
                // A right on any other topic would do.
                lacking[0] = grants(USER, &others);
                (lacking, just_enough(&write))
            }
        };
        assert_eq!(as_nobody, Outcome::NoLogin, "{name} as nobody");
        let lacking = lacking.into_iter().map(|rights| (rights, Outcome::Denied));
        for (rights, expected) in lacking.chain([(enough, Outcome::Passed)]) {
            admin.grant(rights.clone()).await.unwrap();
            assert_eq!(
                attempt(&locked.cluster, Some(USER)).await,
                expected,
                "{name} with {rights:?}"
            );
            admin.revoke(rights).await.unwrap();
        }
    }
}
