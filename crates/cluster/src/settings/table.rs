//! Every topic setting of Kafka 3 and 4. Where their bounds differ, the wider ones hold.

use super::kind::SettingKind::{
    self, Boolean, Choice, Choices, GzipLevel, Int, Long, Off, Ratio, Release, Replicas,
};

const NEVER: &str = "9223372036854775807";
const DAY: &str = "86400000";
const WEEK: &str = "604800000";
const CODECS: &[&str] = &["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"];

/// A setting that topics have.
pub struct Setting {
    /// The setting's name.
    pub name: &'static str,
    /// The values that the setting takes.
    pub kind: SettingKind,
    /// Missing for a setting that Kafka 4 does not list. A new topic has [others](new_defaults) in place of some.
    pub default: Option<&'static str>,
    /// The name of its default among a Kafka broker's settings.
    pub node_name: Option<&'static str>,
    /// Whether Millrace's own API shows it even where it was not given.
    pub(crate) is_main: bool,
}

impl Setting {
    /// The setting with exactly this name.
    pub fn find(name: &str) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| setting.name == name)
    }
}

/// The name, the kind, the default, and the name of that default among a Kafka broker's settings.
#[rustfmt::skip]
pub const SETTINGS: &[Setting] = &[
    main("cleanup.policy", Choices(&["compact", "delete"]), "delete", "log.cleanup.policy"),
    main("delete.retention.ms", Long(0), DAY, "log.cleaner.delete.retention.ms"),
    main("max.compaction.lag.ms", Long(1), NEVER, "log.cleaner.max.compaction.lag.ms"),
    main("max.message.bytes", Int(0, i32::MAX), "8388608", "message.max.bytes"),
    main("message.timestamp.type", Choice(&["CreateTime", "LogAppendTime"]), "CreateTime", "log.message.timestamp.type"),
    main("min.cleanable.dirty.ratio", Ratio, "0.5", "log.cleaner.min.cleanable.ratio"),
    main("min.compaction.lag.ms", Long(0), "0", "log.cleaner.min.compaction.lag.ms"),
    main("retention.bytes", Long(i64::MIN), "-1", "log.retention.bytes"),
    main("retention.ms", Long(-1), WEEK, "log.retention.ms"),

    other("compression.type", Choice(CODECS), "producer", "compression.type"),
    other("max.decompressed.message.bytes", Int(1, i32::MAX - 8), "2147483639", "max.decompressed.message.bytes"),
    other("message.timestamp.after.max.ms", Long(0), NEVER, "log.message.timestamp.after.max.ms"),
    other("message.timestamp.before.max.ms", Long(0), NEVER, "log.message.timestamp.before.max.ms"),
    other("min.insync.replicas", Int(1, i32::MAX), "1", "min.insync.replicas"),
    other("segment.bytes", Int(14, i32::MAX), "1073741824", "log.segment.bytes"),
    other("segment.ms", Long(1), WEEK, "log.roll.ms"),
    only_if_given("message.timestamp.difference.max.ms", Long(0)),

    // The rest change nothing.
    other("compression.gzip.level", GzipLevel, "-1", "compression.gzip.level"),
    other("compression.lz4.level", Int(1, 17), "9", "compression.lz4.level"),
    other("compression.zstd.level", Int(-131_072, 22), "3", "compression.zstd.level"),
    other("errors.deadletterqueue.group.enable", Boolean, "false", ""),
    other("file.delete.delay.ms", Long(0), "60000", "log.segment.delete.delay.ms"),
    other("flush.messages", Long(1), NEVER, "log.flush.interval.messages"),
    other("flush.ms", Long(0), NEVER, "log.flush.interval.ms"),
    other("follower.replication.throttled.replicas", Replicas, "", ""),
    other("index.interval.bytes", Int(0, i32::MAX), "4096", "log.index.interval.bytes"),
    other("leader.replication.throttled.replicas", Replicas, "", ""),
    other("local.retention.bytes", Long(-2), "-2", "log.local.retention.bytes"),
    other("local.retention.ms", Long(-2), "-2", "log.local.retention.ms"),
    other("preallocate", Boolean, "false", "log.preallocate"),
    other("remote.copy.lag.bytes", Long(-1), "-1", "log.remote.copy.lag.bytes"),
    other("remote.copy.lag.ms", Long(-1), "0", "log.remote.copy.lag.ms"),
    other("remote.log.copy.disable", Boolean, "false", ""),
    other("remote.log.delete.on.disable", Boolean, "false", ""),
    other("remote.storage.enable", Off("there is no remote storage"), "false", ""),
    other("segment.index.bytes", Int(4, i32::MAX), "10485760", "log.index.size.max.bytes"),
    other("segment.jitter.ms", Long(0), "0", "log.roll.jitter.ms"),
    other("unclean.leader.election.enable", Boolean, "false", "unclean.leader.election.enable"),
    only_if_given("internal.segment.bytes", Int(i32::MIN, i32::MAX)),
    only_if_given("message.downconversion.enable", Boolean),
    only_if_given("message.format.version", Release),
];

const fn main(
    name: &'static str,
    kind: SettingKind,
    default: &'static str,
    node_name: &'static str,
) -> Setting {
    Setting {
        is_main: true,
        ..other(name, kind, default, node_name)
    }
}

const fn other(
    name: &'static str,
    kind: SettingKind,
    default: &'static str,
    node_name: &'static str,
) -> Setting {
    Setting {
        default: Some(default),
        node_name: if node_name.is_empty() {
            None
        } else {
            Some(node_name)
        },
        ..only_if_given(name, kind)
    }
}

const fn only_if_given(name: &'static str, kind: SettingKind) -> Setting {
    Setting {
        name,
        kind,
        default: None,
        node_name: None,
        is_main: false,
    }
}
