//! `millrace transaction`.

use std::io;
use std::time::Duration;

use anyhow::Result;
use humantime::format_duration;
use millrace_client::{Holdup, TransactionDescription, TransactionSummary};
use millrace_record::now_ms;
use serde_json::{Value, json};

use crate::client_args::ClientArgs;
use crate::terminal::{self, cell, confirm, print, print_json, print_table};

/// See which transactions are open and what they hold up, and abort one
#[derive(clap::Args)]
#[command(after_help = "Example:\n  millrace transaction list")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List the transactions that are open or still ending
    #[command(after_help = "Example:\n  millrace transaction list --all --json")]
    List {
        /// List every transactional id
        #[arg(long)]
        all: bool,
    },
    /// Show where a transaction keeps readers waiting
    #[command(after_help = "Example:\n  millrace transaction describe mailer-1")]
    Describe {
        /// The transactional id
        id: String,
    },
    /// Abort an open transaction now, as its timeout would
    #[command(after_help = "Example:\n  millrace transaction abort mailer-1 --yes")]
    Abort {
        /// The transactional id
        id: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run(args: Args, options: &ClientArgs) -> Result<()> {
    terminal::show_warnings();
    let admin = options.client()?.admin();
    let as_json = options.json;
    match args.verb {
        Verb::List { all } => show_list(&admin.list_transactions(all).await?, all, as_json)?,
        Verb::Describe { id } => {
            show_description(&admin.describe_transaction(&id).await?, as_json)?
        }
        Verb::Abort { id, yes } => {
            if !yes {
                admin.describe_transaction(&id).await?;
                confirm(&format!("abort the open transaction of {id:?}"))?;
            }
            match admin.abort_transaction(&id).await? {
                aborted if as_json => print_json(&json!({"id": id, "aborted": aborted}))?,
                true => print(format_args!("Aborted the transaction of {id:?}."))?,
                false => print(format_args!("{id:?} has no open transaction."))?,
            }
        }
    }
    Ok(())
}

fn age(transaction: &TransactionSummary) -> Option<String> {
    let seconds = (now_ms() - transaction.started_ms?).max(0) / 1000;
    Some(format_duration(Duration::from_secs(seconds as u64)).to_string())
}

fn held_back(holdup: &Holdup) -> Option<u64> {
    let end = holdup.end_offset?;
    Some(end.saturating_sub(holdup.first_offset.unwrap_or(end)))
}

fn summary_json(it: &TransactionSummary) -> Value {
    json!({
        "id": it.id,
        "state": it.state.to_string(),
        "started_ms": it.started_ms,
        "timeout_ms": it.timeout.as_millis() as u64,
        "partition_count": it.partition_count,
        "groups": it.groups,
    })
}

fn show_list(transactions: &[TransactionSummary], all: bool, as_json: bool) -> io::Result<()> {
    if as_json {
        return print_json(&transactions.iter().map(summary_json).collect());
    }
    if transactions.is_empty() {
        match all {
            true => eprintln!("There are no transactional ids."),
            false => eprintln!("No transaction is open."),
        }
        return Ok(());
    }
    let row = |it: &TransactionSummary| {
        [
            it.id.clone(),
            it.state.to_string(),
            age(it).unwrap_or_else(|| "-".into()),
            format_duration(it.timeout).to_string(),
            it.partition_count.to_string(),
            it.groups.join(","),
        ]
    };
    let header = ["ID", "STATE", "AGE", "TIMEOUT", "PARTITIONS", "GROUPS"];
    print_table(header, transactions.iter().map(row))
}

fn show_description(description: &TransactionDescription, as_json: bool) -> io::Result<()> {
    let transaction = &description.transaction;
    let partitions = description.partitions.iter();
    if as_json {
        let holdup = |it: &Holdup| {
            json!({
                "topic": *it.partition.topic,
                "partition": it.partition.partition,
                "first_offset": it.first_offset,
                "end_offset": it.end_offset,
                "held_back": held_back(it),
            })
        };
        let mut json = summary_json(transaction);
        json["coordinator"] = description.coordinator.into();
        json["partitions"] = partitions.map(holdup).collect();
        return print_json(&json);
    }
    let id = &transaction.id;
    let state = transaction.state;
    print(format_args!(
        "The latest transaction of {id:?} is {state}. Its coordinator is node {}.",
        description.coordinator
    ))?;
    let Some(age) = age(transaction) else {
        return Ok(());
    };
    print(format_args!(
        "It began {age} ago, and may stay open for {}.",
        format_duration(transaction.timeout)
    ))?;
    for group in &transaction.groups {
        print(format_args!(
            "Its offsets for group {group:?} wait for it, and so does any new owner of their partitions."
        ))?;
    }
    if partitions.len() == 0 {
        return Ok(());
    }
    let row = |it: &Holdup| {
        [
            it.partition.topic.to_string(),
            it.partition.partition.to_string(),
            cell(it.first_offset),
            cell(it.end_offset),
            cell(held_back(it)),
        ]
    };
    print("")?;
    let header = ["TOPIC", "PARTITION", "READERS STOP AT", "END", "HELD BACK"];
    print_table(header, partitions.map(row))
}
