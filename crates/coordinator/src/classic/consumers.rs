//! What Kafka's consumers put in a classic member's metadata and assignment.

use bytes::{Buf, BufMut, Bytes};

use crate::wire::ClassicMember;

impl ClassicMember {
    /// The topics that a consumer subscribes to.
    pub fn topics(&self) -> Vec<String> {
        let subscription = self.protocols.first().and_then(|it| it.metadata.get(2..));
        list(&mut subscription.unwrap_or_default(), text).unwrap_or_default()
    }

    /// The partitions that a consumer was dealt, by topic.
    pub fn partitions(&self) -> Vec<(String, Vec<u32>)> {
        let topic =
            |input: &mut &[u8]| Some((text(input)?, list(input, |it| it.try_get_u32().ok())?));
        list(&mut self.assignment.get(2..).unwrap_or_default(), topic).unwrap_or_default()
    }

    /// Leaves a consumer's metadata and assignment with only the topics that are `shown`, if they name any other.
    pub fn hide_topics(&mut self, shown: impl Fn(&str) -> bool) {
        let (mut topics, mut dealt) = (self.topics(), self.partitions());
        let named = topics.len() + dealt.len();
        topics.retain(|name| shown(name));
        dealt.retain(|(name, _)| shown(name));
        if topics.len() + dealt.len() < named {
            self.set_topics(&topics, &dealt);
        }
    }

    /// Gives it the metadata and the assignment of a consumer that subscribes to `topics` and was `dealt` these partitions.
    pub fn set_topics(&mut self, topics: &[String], dealt: &[(String, Vec<u32>)]) {
        let subscription = encode(topics, |output, name| put_text(output, name));
        for protocol in &mut self.protocols {
            protocol.metadata = subscription.clone();
        }
        self.assignment = encode(dealt, |output, (name, indexes)| {
            put_text(output, name);
            output.put_u32(indexes.len() as u32);
            indexes.iter().for_each(|&index| output.put_u32(index));
        });
    }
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

/// A subscription or an assignment in version 0. It has none of the assignor's own data, which may name topics too.
fn encode<T>(items: &[T], put: impl Fn(&mut Vec<u8>, &T)) -> Bytes {
    let (version, no_user_data, mut output) = (0, -1, Vec::new());
    output.put_u16(version);
    output.put_u32(items.len() as u32);
    items.iter().for_each(|item| put(&mut output, item));
    output.put_i32(no_user_data);
    output.into()
}
