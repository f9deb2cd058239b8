//! Backpressure: bounds the memory that a node holds for its clients, and closes connections that keep others waiting.
//!
//! This crate knows nothing of protocols, users or records. Start with [`Budget`], then [`Caller`].

mod budget;
mod caller;

pub use budget::{
    Arriving, Behind, Budget, Feeds, OpenCall, PROVEN_BYTES, ReadPermit, ReceiveBudget, SendBudget,
    Unread, Unsent,
};
pub use caller::{Caller, Pulse};
