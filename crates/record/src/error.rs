//! The ways in which bytes can fail to be a batch.

/// Why bytes are not an acceptable batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    /// The bytes do not follow the format.
    #[error("the batch is malformed: {0}")]
    Malformed(&'static str),
    /// The batch was damaged after it was built.
    #[error(
        "the batch is damaged: its checksum is {found:#010x} but its header says {stated:#010x}"
    )]
    Checksum {
        /// What the header says.
        stated: u32,
        /// What the bytes give.
        found: u32,
    },
    /// Its records cannot be decompressed.
    #[error("the batch's {codec} data is damaged: {cause}")]
    Compression {
        /// The codec's name.
        codec: &'static str,
        /// What the codec said.
        cause: String,
    },
    /// One of its records is too large once decompressed.
    #[error("a record of {bytes} bytes before compression is over the limit of {limit}; split it")]
    RecordTooLarge {
        /// The record's size.
        bytes: usize,
        /// The limit, in bytes.
        limit: usize,
    },
    /// Its records are too large once decompressed.
    #[error("the batch decompresses to more than the limit of {limit} bytes; send smaller batches")]
    ExpandsTooFar {
        /// The limit, in bytes.
        limit: usize,
    },
}
