//! The options of `millrace consume`, with those for reading as a member of a group.

use std::time::Duration;

use millrace_client::{Assignor, Client, CommitMode, ConsumerOptions, Isolation, StartAt};

use crate::client_args::{ClientArgs, timeout};
use crate::place;

/// Print a topic's records, and follow it until Ctrl-C
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  millrace consume email.send --from 10m --until-end --json\n  millrace consume email.send --group email-send-group --until-end"
)]
pub struct Args {
    /// The topics
    #[arg(required = true, value_name = "TOPIC")]
    pub topics: Vec<String>,
    /// Read only this partition
    #[arg(long, value_name = "P", conflicts_with = "group")]
    pub partition: Option<u32>,
    /// Where to start in each partition: start, end, an offset, an RFC 3339 time, or an age such as 10m.
    /// A group starts there only where it has no committed offset
    #[arg(long, value_name = "PLACE", default_value = "start", value_parser = place::parse)]
    pub from: StartAt,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    pub count: Option<usize>,
    /// Stop at the end offsets as they stand now, or where an open transaction begins
    #[arg(long)]
    pub until_end: bool,
    /// Also read the records of transactions that are open or aborted
    #[arg(long)]
    uncommitted: bool,
    #[command(flatten)]
    pub member: GroupArgs,
}

impl Args {
    pub fn client(&self, options: &ClientArgs) -> anyhow::Result<Client> {
        let isolation = if self.uncommitted {
            Isolation::Uncommitted
        } else {
            Isolation::Committed
        };
        Ok(options.client()?.with_isolation(isolation))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Group options")]
#[group(skip)]
pub struct GroupArgs {
    /// Share the partitions with the other members of this group, and commit what has been printed
    #[arg(long, value_name = "G")]
    pub group: Option<String>,
    /// How the partitions are shared [default: sticky]
    #[arg(long, requires = "group")]
    assignor: Option<Sharing>,
    /// How long this process may be frozen or cut off before it loses its partitions, from 1s to 1h [default: 10s]
    #[arg(long, requires = "group", value_name = "DURATION", value_parser = timeout)]
    session_timeout: Option<Duration>,
    /// A label that `millrace group describe` shows
    #[arg(long, requires = "group", value_name = "ID")]
    client_id: Option<String>,
    /// What a crash does to the records under way [default: at-least-once]
    #[arg(long, requires = "group")]
    pub delivery: Option<Delivery>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sharing {
    /// Evenly, moving as few as possible
    Sticky,
    /// Each topic in consecutive shares
    Range,
    /// Dealt to the members in turn
    RoundRobin,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Delivery {
    /// Commit after printing: a crash repeats records
    AtLeastOnce,
    /// Commit before printing: a crash loses records
    AtMostOnce,
}

impl GroupArgs {
    pub fn options(&self) -> ConsumerOptions {
        let mut options = ConsumerOptions::default()
            .client_id(self.client_id.clone().unwrap_or_default())
            .assignor(match self.assignor {
                None | Some(Sharing::Sticky) => Assignor::Sticky,
                Some(Sharing::Range) => Assignor::Range,
                Some(Sharing::RoundRobin) => Assignor::RoundRobin,
            })
            .commit_mode(match self.delivery {
                None | Some(Delivery::AtLeastOnce) => CommitMode::AtLeastOnce,
                Some(Delivery::AtMostOnce) => CommitMode::AtMostOnce,
            });
        if let Some(timeout) = self.session_timeout {
            options = options.session_timeout(timeout);
        }
        options
    }
}
