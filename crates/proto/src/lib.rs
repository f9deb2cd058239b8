//! The code generated from `proto/millrace/v1`, and the little that both ends of a call share.
//!
//! This crate must not know how a node or a client works. Start with the `.proto` files.

mod codec;
mod convert;
mod status;

pub use codec::{MAX_REQUEST_PARTS, decode};

/// Version 1 of the API.
#[allow(
    missing_docs,
    reason = "tonic does not document the modules that it generates"
)]
pub mod v1 {
    tonic::include_proto!("millrace.v1");
}

/// The API's file descriptors, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
