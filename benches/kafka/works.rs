//! The works that the systems are compared on.

/// In the order in which they run. The last two each lose a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Work {
    /// From starting three brokers to the first acknowledged write
    Start,
    /// 1 KiB records into 16 partitions, with the client's defaults
    Default,
    /// The same in batches of 256 KiB, with a linger of 10 ms
    Large,
    /// 100-byte records
    Small,
    /// Keyed 1 KiB records from 20 producers into 256 partitions
    Keyed,
    /// 1 KiB records at half of Kafka's median rate in `default`
    Half,
    /// One record at a time, without linger
    Serial,
    /// One transaction at a time, of ten 1 KiB records for two of 16 partitions
    Transaction,
    /// The same from 16 producers at once
    Transactions,
    /// The load of `default`, read by five groups at once
    Groups,
    /// 2,000 keyed 200-byte records a second over 1,000 partitions
    Trickle,
    /// 500 records a second, dealt in turn to 5,000 partitions, and to 16 for comparison
    Dealt,
    /// Keyed 200-byte records at full speed into 3,000 partitions
    Wide,
    /// One partition's backlog that has just been written, beside a light producer
    Backlog,
    /// The same from a cold page cache
    Cold,
    /// Sixty times the duration, with retention at work
    Sustained,
    /// A broker is killed under the load of `half`, or under a light one
    Failover,
    /// 10,000 partitions that are written once
    Idle,
}
