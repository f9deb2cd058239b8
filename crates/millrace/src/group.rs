//! `millrace group`.

use std::collections::HashMap;
use std::io;

use anyhow::{Result, ensure};
use millrace_client::{
    Admin, ErrorCode, Group, GroupDescription, GroupMember, GroupProgress, StartAt, TopicPartition,
};
use serde_json::{Value, json};

use crate::client_args::ClientArgs;
use crate::place;
use crate::terminal::{self, cell, confirm, counted, print, print_json, print_table, row, table};

/// Inspect, reset and delete consumer groups
#[derive(clap::Args)]
#[command(after_help = "Example:\n  millrace group describe email-send-group")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List the groups
    #[command(after_help = "Example:\n  millrace group list --json")]
    List,
    /// Show a group's members, and how far behind it is in each partition
    #[command(after_help = "Example:\n  millrace group describe email-send-group")]
    Describe {
        /// The group
        name: String,
    },
    /// Set where a group without members reads next. It shows the change first
    #[command(
        after_help = "Example:\n  millrace group reset email-send-group --topic email.send --to 10m --yes"
    )]
    Reset(Reset),
    /// Delete a group without members, and its offsets
    #[command(after_help = "Example:\n  millrace group delete email-send-group --yes")]
    Delete {
        /// The group
        name: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
}

#[derive(clap::Args)]
struct Reset {
    /// The group. It is created if need be
    name: String,
    /// The topic
    #[arg(long, value_name = "T")]
    topic: String,
    /// Only this partition
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
    /// start, end, an offset, an RFC 3339 time, or an age such as 10m
    #[arg(long, value_name = "PLACE", value_parser = place::parse)]
    to: StartAt,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

pub async fn run(args: Args, options: &ClientArgs) -> Result<()> {
    terminal::show_warnings();
    let admin = options.client()?.admin();
    let as_json = options.json;
    match args.verb {
        Verb::List => show_list(&admin.list_groups().await?, as_json)?,
        Verb::Describe { name } => show_description(&admin.describe_group(&name).await?, as_json)?,
        Verb::Reset(args) => reset(&admin, args, as_json).await?,
        Verb::Delete { name, yes } => {
            if !yes {
                check_empty(&admin.describe_group(&name).await?.group)?;
                confirm(&format!("delete group {name:?} and its offsets"))?;
            }
            admin.delete_group(&name).await?;
            let sentence = format!("Deleted group {name:?}.");
            terminal::print_outcome((json!({"name": name, "deleted": true}), sentence), as_json)?;
        }
    }
    Ok(())
}

/// The node would refuse too. Checking first spares the person a question that cannot lead anywhere.
fn check_empty(group: &Group) -> Result<()> {
    ensure!(
        group.member_count == 0,
        "group {:?} has {}; stop its consumers first",
        group.name,
        counted(group.member_count, "member")
    );
    Ok(())
}

async fn reset(admin: &Admin, args: Reset, as_json: bool) -> Result<()> {
    let Reset { name, topic, .. } = &args;
    match admin.describe_group(name).await {
        Err(missing) if missing.code() == ErrorCode::GroupNotFound => {
            eprintln!("warning: {missing} (this creates it)");
        }
        described => check_empty(&described?.group)?,
    }
    let find = async |place| place::find(admin, topic, args.partition, place).await;
    let places = find(args.to).await?;
    let ends = find(StartAt::End).await?;
    let committed = admin.committed_offsets(name).await?;
    let mut changes = Vec::new();
    for (place, end) in places.into_iter().zip(ends) {
        let partition = TopicPartition::new(&**topic, place.partition);
        let new = place.offset;
        ensure!(
            new <= end.offset,
            "offset {new} is out of range: {partition} ends at {}; give a lower --to, or another --partition",
            end.offset
        );
        changes.push((committed.get(&partition).copied(), partition, new));
    }
    let rows = changes
        .iter()
        .map(|(old, it, new)| row![topic, it.partition, cell(*old), new]);
    let header = ["TOPIC", "PARTITION", "COMMITTED", "NEW"];
    eprintln!("{}", table(header, rows));
    if !args.yes {
        confirm(&format!("reset group {name:?} to these offsets"))?;
    }
    let offsets = changes.iter().map(|(_, it, new)| (it.clone(), *new));
    admin.commit_offsets(name, offsets).await?;
    let partitions = counted(changes.len() as u64, "partition");
    let sentence = format!("Reset group {name:?} in {partitions}.");
    let offsets = changes.iter().map(|(old, partition, new)| {
        json!({"topic": topic, "partition": partition.partition, "previous": old, "committed": new})
    });
    let json = json!({"name": name, "offsets": Vec::from_iter(offsets)});
    Ok(terminal::print_outcome((json, sentence), as_json)?)
}

fn group_json(group: &Group) -> Value {
    json!({"name": group.name, "state": group.state.to_string(), "member_count": group.member_count})
}

fn show_list(groups: &[Group], as_json: bool) -> io::Result<()> {
    if as_json {
        return print_json(&groups.iter().map(group_json).collect());
    }
    if groups.is_empty() {
        eprintln!("There are no groups. `millrace consume TOPIC --group NAME` makes one.");
        return Ok(());
    }
    let row = |group: &Group| row![group.name, group.state, group.member_count];
    print_table(["GROUP", "STATE", "MEMBERS"], groups.iter().map(row))
}

fn member_json(member: &GroupMember) -> Value {
    let partitions = member.partitions.iter();
    let partitions = partitions.map(|it| json!({"topic": *it.topic, "partition": it.partition}));
    json!({
        "id": member.id,
        "client_id": member.client_id,
        "topics": member.topics,
        "partitions": Vec::from_iter(partitions),
    })
}

fn progress_json(progress: &GroupProgress) -> Value {
    let mut json = json!({
        "topic": *progress.partition.topic,
        "partition": progress.partition.partition,
        "committed": progress.committed,
        "end_offset": progress.end_offset,
        "lag": progress.lag,
        "waiting_for": progress.waiting_for,
    });
    if progress.removed_unread > 0 {
        json["removed_unread"] = progress.removed_unread.into();
    }
    json
}

fn show_description(description: &GroupDescription, as_json: bool) -> io::Result<()> {
    let group = &description.group;
    let coordinator = description.coordinator;
    let members = &description.members;
    let offsets = &description.offsets;
    if as_json {
        let mut json = group_json(group);
        json["coordinator"] = coordinator.into();
        json["members"] = members.iter().map(member_json).collect();
        json["offsets"] = offsets.iter().map(progress_json).collect();
        return print_json(&json);
    }
    let name = &group.name;
    let state = group.state;
    print(format_args!(
        "Group {name:?} is {state}. Its coordinator is node {coordinator}.\n"
    ))?;
    if !members.is_empty() {
        let row = |it: &GroupMember| row![it.id, it.client_id, it.partitions.len()];
        let header = ["MEMBER", "CLIENT ID", "PARTITIONS"];
        print_table(header, members.iter().map(row))?;
        print("")?;
    }
    let mut owners = HashMap::new();
    for member in members {
        owners.extend(member.partitions.iter().map(|it| (it, member.id.as_str())));
    }
    let row = |it: &GroupProgress| {
        [
            it.partition.topic.to_string(),
            it.partition.partition.to_string(),
            cell(it.committed),
            cell(it.end_offset),
            cell(it.lag),
            owners.get(&it.partition).copied().unwrap_or("-").into(),
        ]
    };
    let header = ["TOPIC", "PARTITION", "COMMITTED", "END", "LAG", "OWNER"];
    print_table(header, offsets.iter().map(row))?;
    let overtaken = offsets.iter().filter(|it| it.removed_unread > 0);
    for (place, it) in overtaken.enumerate() {
        if place == 0 {
            print("\nRetention or a trim has overtaken the group:")?;
        }
        print(format_args!(
            "{}: up to {} records were removed unread",
            it.partition, it.removed_unread
        ))?;
    }
    let waits = offsets
        .iter()
        .filter_map(|it| Some((&it.partition, it.waiting_for?)));
    for (place, (held_back, earlier)) in waits.enumerate() {
        if place == 0 {
            print("\nAfter a resize, a key's records wait until its earlier ones are committed:")?;
        }
        let earlier = TopicPartition::new(&*held_back.topic, earlier);
        print(format_args!("{held_back} is waiting for {earlier}"))?;
    }
    Ok(())
}
