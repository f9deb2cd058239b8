//! `millrace topic`.

use std::io;
use std::time::{Duration, UNIX_EPOCH};

use clap::value_parser;
use millrace_client::{
    Admin, ClusterStatus, ConfigChange, NewTopic, PartitionDescription, StartAt, Topic,
    TopicDescription,
};
use serde_json::{Value, json};

use crate::client_args::ClientArgs;
use crate::cluster::follow;
use crate::terminal::{
    self, Outcome, confirm, counted, key_value, print, print_json, print_table, row,
};

/// Create, inspect, change and delete topics
#[derive(clap::Args)]
#[command(after_help = "Example:\n  millrace topic create email.send --partitions 3")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Create a topic, and wait until it can be written
    #[command(
        after_help = "Example:\n  millrace topic create email.send --partitions 3 --config max.message.bytes=1MiB"
    )]
    Create(Create),
    /// List the topics
    #[command(after_help = "Example:\n  millrace topic list --json")]
    List,
    /// Show a topic's settings, and each partition's leader, replicas and offsets
    #[command(after_help = "Example:\n  millrace topic describe email.send")]
    Describe {
        /// The topic
        name: String,
    },
    /// Change a topic's settings or its number of replicas, all or none
    #[command(
        after_help = "Example:\n  millrace topic alter email.send --config max.message.bytes=2MiB"
    )]
    Alter(Alter),
    /// Grow or shrink a topic while it is in use, and keep each key's records in order
    #[command(after_help = "Example:\n  millrace topic resize email.send --partitions 5")]
    Resize(Resize),
    /// Remove a partition's oldest records
    #[command(
        after_help = "Example:\n  millrace topic trim email.send --partition 0 --before 0 --yes"
    )]
    Trim(Trim),
    /// Give up whole damaged batches that no replica has intact, so that readers pass over them
    #[command(
        after_help = "Example:\n  millrace topic discard email.send --partition 0 --offset 0 --yes"
    )]
    Discard(Discard),
    /// Delete a topic and its records
    #[command(after_help = "Example:\n  millrace topic delete email.send --yes")]
    Delete {
        /// The topic
        name: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
}

#[derive(clap::Args)]
struct Resize {
    /// The topic
    name: String,
    /// How many partitions are to take writes. Any others stay readable until retention empties them
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    partitions: u32,
    /// Shrink it although Kafka clients have written to it in the last day, or grow it although it is compacted
    #[arg(long)]
    force: bool,
    /// Do not ask before shrinking
    #[arg(long)]
    yes: bool,
}

#[derive(clap::Args)]
struct Trim {
    /// The topic
    name: String,
    /// The partition
    #[arg(long, value_name = "P")]
    partition: u32,
    /// The first offset to keep, up to the partition's end
    #[arg(long, value_name = "OFFSET")]
    before: u64,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

#[derive(clap::Args)]
struct Discard {
    /// The topic
    name: String,
    /// The partition
    #[arg(long, value_name = "P")]
    partition: u32,
    /// The first damaged offset, as `millrace cluster status` gives it
    #[arg(long, value_name = "OFFSET")]
    offset: u64,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

#[derive(clap::Args)]
struct Create {
    /// Up to 249 of the characters a-z, A-Z, 0-9, '.', '_' and '-'
    name: String,
    /// How many partitions it has
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    partitions: u32,
    /// How many nodes hold each partition [default: 3, or every node if there are fewer]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    replicas: Option<u32>,
    /// A setting, by its Kafka name; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    config: Vec<(String, String)>,
    /// Succeed, changing nothing, if the topic exists
    #[arg(long)]
    if_not_exists: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
struct Alter {
    /// The topic
    name: String,
    /// A setting's new value; may be repeated
    #[arg(long, group = "change", value_name = "KEY=VALUE", value_parser = setting)]
    config: Vec<(String, String)>,
    /// A setting to put back to its default; may be repeated
    #[arg(long, group = "change", value_name = "KEY")]
    reset: Vec<String>,
    /// How many nodes hold each partition. It waits for the new replicas while every node is up
    #[arg(long, group = "change", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    replicas: Option<u32>,
}

/// Refuses a retention of a few milliseconds without its unit, which is most likely a count of days or hours and would
/// remove every record. 0 and 1 pass, because they are the usual way to empty a topic.
fn setting(text: &str) -> Result<(String, String), String> {
    let (name, value) = key_value(text)?;
    match value.trim().parse::<u64>() {
        Ok(number @ 2..100) if name.trim().eq_ignore_ascii_case("retention.ms") => Err(format!(
            "records would be kept for {number} milliseconds; give the unit, as in {number}d, {number}h or {number}ms"
        )),
        _ => Ok((name, value)),
    }
}

/// Warns if a retention has just been given to a topic that is only compacted.
fn warn_of_idle_retention(topic: &Topic, given: &[(String, String)]) {
    let is_limit = |(name, value): &(String, String)| {
        name.trim().to_lowercase().starts_with("retention.") && value.trim() != "-1"
    };
    let policy = topic.config.get("cleanup.policy");
    if policy.is_some_and(|it| it == "compact") && given.iter().any(is_limit) {
        eprintln!(
            "warning: topic {:?} is only compacted, so its retention does not apply; for both, set cleanup.policy=compact,delete",
            topic.name
        );
    }
}

pub async fn run(args: Args, options: &ClientArgs) -> anyhow::Result<()> {
    terminal::show_warnings();
    let admin = options.client()?.admin();
    let outcome = match args.verb {
        Verb::List => return Ok(show_list(&admin.list_topics().await?, options.json)?),
        Verb::Describe { name } => {
            let description = admin.describe_topic(&name).await?;
            return Ok(show_description(&description, options.json)?);
        }
        Verb::Create(args) => create(&admin, args).await?,
        Verb::Alter(args) => alter(&admin, args, options).await?,
        Verb::Resize(args) => resize(&admin, args).await?,
        Verb::Trim(args) => trim(&admin, args).await?,
        Verb::Discard(args) => discard(&admin, args).await?,
        Verb::Delete { name, yes } => {
            if !yes {
                // A mistyped name is reported before the question, not after it.
                admin.describe_topic(&name).await?;
                confirm(&format!("delete topic {name:?} and all its records"))?;
            }
            admin.delete_topic(&name).await?;
            let sentence = format!("Deleted topic {name:?}.");
            (json!({"name": name, "deleted": true}), sentence)
        }
    };
    Ok(terminal::print_outcome(outcome, options.json)?)
}

async fn create(admin: &Admin, args: Create) -> anyhow::Result<Outcome> {
    let mut new = NewTopic::new(&args.name)
        .partitions(args.partitions)
        .if_not_exists(args.if_not_exists);
    if let Some(replicas) = args.replicas {
        new = new.replicas(replicas);
    }
    for (key, value) in &args.config {
        new = new.config(key, value);
    }
    let outcome = admin.create_topic(new).await?;
    warn_of_idle_retention(&outcome.topic, &args.config);
    let name = &args.name;
    let shape = shape(&outcome.topic);
    if outcome.created && outcome.topic.replica_count == 2 {
        warn_of_two(name);
    }
    let mut json = topic_json(&outcome.topic);
    json["created"] = outcome.created.into();
    let sentence = if outcome.created {
        format!("Created topic {name:?} with {shape}.")
    } else {
        format!("Topic {name:?} exists already, with {shape}.")
    };
    Ok((json, sentence))
}

fn warn_of_two(name: &str) {
    eprintln!(
        "warning: a majority of 2 replicas is both of them, so topic {name:?} stops when either node is down; 3 replicas survive a failure"
    );
}

async fn alter(admin: &Admin, args: Alter, options: &ClientArgs) -> anyhow::Result<Outcome> {
    let mut change = ConfigChange::new();
    for (key, value) in &args.config {
        change = change.set(key, value);
    }
    for key in &args.reset {
        change = change.reset(key);
    }
    let change = change.replicas(args.replicas.unwrap_or(0));
    let topic = admin.alter_topic(&args.name, change).await?;
    warn_of_idle_retention(&topic, &args.config);
    if args.replicas == Some(2) {
        warn_of_two(&args.name);
    }
    if args.replicas.is_some() {
        let is_done = |status: &ClusterStatus| {
            status.moves == Some(0) || status.nodes.iter().any(|it| !it.up)
        };
        follow(options, &admin.cluster_status().await?, is_done).await?;
    }
    let named = args.config.iter().map(|(key, _)| key).chain(&args.reset);
    let values = named.filter_map(|key| Some(format!("{key}={}", topic.config.get(key)?)));
    let replicas = args.replicas.map(|count| counted(count, "replica"));
    let values = Vec::from_iter(values.chain(replicas)).join(", ");
    let sentence = format!("Topic {:?} now has {values}.", topic.name);
    Ok((topic_json(&topic), sentence))
}

async fn resize(admin: &Admin, args: Resize) -> anyhow::Result<Outcome> {
    let name = args.name;
    let partitions = args.partitions;
    if !args.yes {
        let present = admin.describe_topic(&name).await?.topic.partition_count;
        if partitions < present {
            confirm(&format!(
                "shrink topic {name:?} from {present} partitions to {partitions}"
            ))?;
        }
    }
    let topic = match args.force {
        true => admin.force_resize_topic(&name, partitions).await?,
        false => admin.resize_topic(&name, partitions).await?,
    };
    let sentence = format!("Topic {name:?} has {}.{}", shape(&topic), draining(&topic));
    Ok((topic_json(&topic), sentence))
}

async fn trim(admin: &Admin, args: Trim) -> anyhow::Result<Outcome> {
    let name = args.name;
    let partition = args.partition;
    let before = args.before;
    if !args.yes {
        let start = admin.find_offset(&name, partition, StartAt::Start).await?;
        let records = counted(before.saturating_sub(start.offset), "record");
        confirm(&format!(
            "remove {records} from partition {partition} of topic {name:?}"
        ))?;
    }
    let start = admin.trim_topic(&name, partition, before).await?;
    Ok((
        json!({"name": name, "partition": partition, "start_offset": start}),
        format!("Partition {partition} of topic {name:?} starts at offset {start}."),
    ))
}

async fn discard(admin: &Admin, args: Discard) -> anyhow::Result<Outcome> {
    let Discard {
        name,
        partition,
        offset,
        yes,
    } = args;
    let place = format!("partition {partition} of topic {name:?}");
    if !yes {
        confirm(&format!(
            "discard the damaged batch at offset {offset}, and any right after it, in {place}"
        ))?;
    }
    let offsets = admin.discard_damaged(&name, partition, offset).await?;
    let sentence = match offsets.is_empty() {
        true => {
            format!("Offset {offset} in {place} holds no damaged record, so nothing was discarded.")
        }
        false => format!(
            "Discarded offsets {} to {} in {place}.",
            offsets.start,
            offsets.end - 1
        ),
    };
    Ok((
        json!({"name": name, "partition": partition, "start_offset": offsets.start, "end_offset": offsets.end}),
        sentence,
    ))
}

fn shape(topic: &Topic) -> String {
    let partitions = counted(topic.partition_count, "partition");
    let replicas = counted(topic.replica_count, "replica");
    format!("{partitions} and {replicas}")
}

fn draining(topic: &Topic) -> String {
    match (topic.partition_count, topic.draining_count) {
        (_, 0) => String::new(),
        (first, 1) => {
            format!(" Partition {first} is draining: it stays readable until retention empties it.")
        }
        (first, count) => format!(
            " Partitions {first} to {} are draining: they stay readable until retention empties them.",
            first + count - 1
        ),
    }
}

fn topic_json(topic: &Topic) -> Value {
    json!({
        "name": topic.name,
        "id": topic.id,
        "partition_count": topic.partition_count,
        "draining_count": topic.draining_count,
        "resizing_to": topic.resizing_to,
        "resize_failure": topic.resize_failure,
        "replica_count": topic.replica_count,
        "config": topic.config,
    })
}

fn show_list(topics: &[Topic], as_json: bool) -> io::Result<()> {
    if as_json {
        return print_json(&topics.iter().map(topic_json).collect());
    }
    if topics.is_empty() {
        eprintln!("There are no topics. Create one with `millrace topic create NAME`.");
        return Ok(());
    }
    let row = |topic: &Topic| {
        let partitions = match topic.draining_count {
            0 => topic.partition_count.to_string(),
            draining => format!("{} (+{draining} draining)", topic.partition_count),
        };
        row![topic.name, partitions, topic.replica_count]
    };
    print_table(["TOPIC", "PARTITIONS", "REPLICAS"], topics.iter().map(row))
}

fn show_description(description: &TopicDescription, as_json: bool) -> io::Result<()> {
    let topic = &description.topic;
    let partitions = description.partitions.iter();
    if as_json {
        let mut json = topic_json(topic);
        json["partitions"] = partitions.map(partition_json).collect();
        return print_json(&json);
    }
    let name = &topic.name;
    let id = &topic.id;
    let shape = shape(topic);
    let draining = draining(topic);
    print(format!("Topic {name:?} ({id}) has {shape}.{draining}"))?;
    let last_kafka_write = partitions.clone().filter_map(|it| it.kafka_write_ms).max();
    if let Some(time_ms) = last_kafka_write.filter(|_| topic.draining_count > 0) {
        let time = UNIX_EPOCH + Duration::from_millis(time_ms.max(0) as u64);
        print(format_args!(
            "A Kafka client last wrote to it at {}. Kafka's producers also write to draining partitions, so none is freed until they have stopped.",
            humantime::format_rfc3339_seconds(time)
        ))?;
    }
    if let Some(count) = topic.resizing_to {
        let partitions = counted(count, "partition");
        print(format_args!("It is being resized to {partitions}."))?;
    } else if let Some(why) = &topic.resize_failure {
        print(format_args!("Its last resize was undone: {why}"))?;
    }
    print("")?;
    let settings = topic.config.clone().into_iter();
    print_table(["SETTING", "VALUE"], settings.map(<[String; 2]>::from))?;
    print("")?;
    let header = ["PARTITION", "LEADER", "REPLICAS", "IN SYNC", "START", "END"];
    print_table(header, partitions.map(partition_row))
}

fn partition_json(partition: &PartitionDescription) -> Value {
    json!({
        "id": partition.id,
        "leader": partition.leader,
        "replicas": partition.replicas,
        "in_sync": partition.in_sync,
        "start_offset": partition.start_offset,
        "end_offset": partition.end_offset,
        "draining": partition.draining,
        "kafka_write_ms": partition.kafka_write_ms,
    })
}

fn partition_row(partition: &PartitionDescription) -> [String; 6] {
    fn cell<T: ToString>(numbers: &[T]) -> String {
        let numbers: Vec<_> = numbers.iter().map(T::to_string).collect();
        if numbers.is_empty() {
            "-".to_owned()
        } else {
            numbers.join(",")
        }
    }
    [
        match partition.draining {
            true => format!("{} (draining)", partition.id),
            false => partition.id.to_string(),
        },
        cell(partition.leader.as_slice()),
        cell(&partition.replicas),
        cell(&partition.in_sync),
        cell(partition.start_offset.as_slice()),
        cell(partition.end_offset.as_slice()),
    ]
}
