//! The ids that nodes and clients share.

use std::fmt;
use std::str::FromStr;

use uuid::Uuid;

/// A record's place in its partition.
pub type Offset = u64;

/// A node's id, chosen by its operator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u32);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A topic's id. Unlike its name, it is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(pub Uuid);

impl TopicId {
    /// A new id, which is a UUID of version 7: the time, and 74 random bits.
    pub fn random() -> Self {
        let now_ms = crate::now_ms().unsigned_abs();
        let random = Uuid::new_v4().into_bytes();
        // The builder overwrites the bits that hold the random UUID's version and variant.
        let [_, _, _, _, _, _, rest @ ..] = random;
        Self(uuid::Builder::from_unix_timestamp_millis(now_ms, &rest).into_uuid())
    }

    /// When the id was made, in milliseconds since 1970. Ids from earlier releases hold no time.
    pub fn created_ms(self) -> Option<i64> {
        let (seconds, nanoseconds) = self.0.get_timestamp()?.to_unix();
        Some(seconds as i64 * 1000 + i64::from(nanoseconds / 1_000_000))
    }
}

impl fmt::Display for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for TopicId {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}
