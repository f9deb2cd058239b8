//! What Kafka's consumers put in a classic member's metadata and assignment.

use bytes::{Buf, BufMut, Bytes};

use crate::wire::ClassicMember;

/// Later versions only add fields.
const LAST_VERSION: u16 = 3;

/// Partitions, by the name of their topic.
pub type ByTopic = Vec<(String, Vec<u32>)>;

/// What a consumer says of itself when it joins.
#[derive(Debug, Default, PartialEq)]
pub struct Subscription {
    pub topics: Vec<String>,
    /// What a cooperative consumer holds on to through the rebalance.
    pub owned: ByTopic,
    pub rack: Option<String>,
}

impl Subscription {
    fn parse(mut input: &[u8]) -> Option<Self> {
        let input = &mut input;
        let version = version(input)?;
        let mut subscription = Self {
            topics: list(input, text)?,
            ..Self::default()
        };
        user_data(input)?;
        if version >= 1 {
            subscription.owned = by_topic(input)?;
        }
        if version >= 2 {
            let _generation = input.try_get_i32().ok()?;
        }
        if version >= 3 && *input.first()? < 0x80 {
            subscription.rack = Some(text(input)?).filter(|rack| !rack.is_empty());
        }
        Some(subscription)
    }
}

impl ClassicMember {
    /// A consumer's metadata, if all of it can be read.
    pub(crate) fn subscription(&self) -> Option<Subscription> {
        Subscription::parse(&self.protocols.first()?.metadata)
    }

    /// The partitions that a consumer was assigned, unless its assignor has sent data of its own along.
    ///
    /// librdkafka's `cooperative-sticky` returns each member's own data with its assignment, and no member reads it.
    pub fn plain_assignment(&self) -> Option<ByTopic> {
        let input = &mut &self.assignment[..];
        if input.is_empty() {
            return Some(Vec::new());
        }
        version(input)?;
        let assigned = by_topic(input)?;
        let assignor = self.protocols.first().map(|protocol| &protocol.name[..]);
        (user_data(input)?.is_empty() || assignor == Some("cooperative-sticky")).then_some(assigned)
    }

    /// Every topic that a consumer subscribes to, holds or was assigned.
    pub fn named_topics(&self) -> Vec<String> {
        let Subscription { topics, owned, .. } = self.subscription().unwrap_or_default();
        let held = owned.into_iter().chain(self.partitions());
        held.map(|(name, _)| name).chain(topics).collect()
    }

    /// The topics that a consumer subscribes to.
    pub fn topics(&self) -> Vec<String> {
        let subscription = self.protocols.first().and_then(|it| it.metadata.get(2..));
        list(&mut subscription.unwrap_or_default(), text).unwrap_or_default()
    }

    /// The partitions that a consumer was assigned, by topic.
    pub fn partitions(&self) -> ByTopic {
        by_topic(&mut self.assignment.get(2..).unwrap_or_default()).unwrap_or_default()
    }

    /// Leaves a consumer's metadata and assignment with only the topics that are `shown`, if they name any other.
    pub fn hide_topics(&mut self, shown: impl Fn(&str) -> bool) {
        let mut topics = self.topics();
        let mut assigned = self.partitions();
        let named = topics.len() + assigned.len();
        topics.retain(|name| shown(name));
        assigned.retain(|(name, _)| shown(name));
        if topics.len() + assigned.len() < named {
            self.set_topics(&topics, &assigned);
        }
    }

    /// Gives the member the metadata and assignment of a consumer that subscribes to `topics` and has `assigned`.
    pub fn set_topics(&mut self, topics: &[String], assigned: &[(String, Vec<u32>)]) {
        let subscription = encode(0, topics, |output, name| put_text(output, name));
        for protocol in &mut self.protocols {
            protocol.metadata = subscription.clone();
        }
        self.set_assignment(assigned);
    }

    /// Assigns a consumer these partitions, in the version of its subscription.
    pub(crate) fn set_assignment(&mut self, assigned: &[(String, Vec<u32>)]) {
        let own = self.protocols.first();
        let own = own.and_then(|it| version(&mut &it.metadata[..]));
        let version = own.unwrap_or(0).min(LAST_VERSION);
        self.assignment = encode(version, assigned, |output, (name, indexes)| {
            put_text(output, name);
            output.put_u32(indexes.len() as u32);
            indexes.iter().for_each(|&index| output.put_u32(index));
        });
    }
}

fn version(input: &mut &[u8]) -> Option<u16> {
    input.try_get_i16().ok()?.try_into().ok()
}

/// An assignor's own data, which is empty if the assignor sent none.
fn user_data<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(input.try_get_i32().ok()?).unwrap_or(0);
    input.split_off(..length)
}

fn by_topic(input: &mut &[u8]) -> Option<ByTopic> {
    let indexes = |input: &mut &[u8]| list(input, |it| it.try_get_u32().ok());
    list(input, |input| Some((text(input)?, indexes(input)?)))
}

fn text(input: &mut &[u8]) -> Option<String> {
    let length = input.try_get_u16().ok()?.into();
    String::from_utf8(input.split_off(..length)?.to_vec()).ok()
}

/// A consumer's subscription and assignment each begin with a version and such a list.
fn list<T>(input: &mut &[u8], item: impl Fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    let count = input.try_get_u32().ok().filter(|&count| count <= 100_000)?;
    (0..count).map(|_| item(input)).collect()
}

fn put_text(output: &mut Vec<u8>, text: &str) {
    output.put_u16(text.len() as u16);
    output.put_slice(text.as_bytes());
}

/// An assignment, or a subscription in version 0. Both leave out the assignor's own data, which may name topics too.
fn encode<T>(version: u16, items: &[T], put: impl Fn(&mut Vec<u8>, &T)) -> Bytes {
    let no_user_data = -1;
    let mut output = Vec::new();
    output.put_u16(version);
    output.put_u32(items.len() as u32);
    items.iter().for_each(|item| put(&mut output, item));
    output.put_i32(no_user_data);
    output.into()
}
