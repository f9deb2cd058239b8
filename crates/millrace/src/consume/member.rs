//! `millrace consume --group`.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use millrace_client::{
    Admin, Consumer, ErrorCode, Event, GroupProgress, Offset, StartAt, StoredRecord, TopicPartition,
};
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::sync::CancellationToken;

use super::args::{Args, Delivery};
use super::output::{Output, out_of_time, output_closed};
use crate::client_args::ClientArgs;

/// How often `--until-end` looks at what the other members have committed.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_CLOSE: Duration = Duration::from_secs(10);

/// The end offsets that `--until-end` stops at.
struct Ends {
    all: HashMap<TopicPartition, Offset>,
    /// The ends that neither this member nor the group's commits have reached.
    unreached: HashMap<TopicPartition, Offset>,
    /// Where the group stood at the last look.
    seen: HashMap<TopicPartition, Offset>,
}

impl Ends {
    fn reach(&mut self, positions: impl IntoIterator<Item = (TopicPartition, Offset)>) {
        for (partition, position) in positions {
            let end = self.unreached.get(&partition);
            if end.is_some_and(|&end| position >= end) {
                self.unreached.remove(&partition);
            }
        }
    }

    /// Ends a partition at a resize's barrier if it waits there for records past another's end, as behind an open transaction.
    fn stop_at_barriers(&mut self, progress: &[GroupProgress]) {
        let committed = progress
            .iter()
            .map(|it| (&it.partition, it.committed.unwrap_or(0)));
        let committed: HashMap<_, _> = committed.collect();
        for it in progress {
            let awaited = it
                .waiting_for
                .map(|index| TopicPartition::new(it.partition.topic.clone(), index));
            if awaited.is_some_and(|other| committed.get(&other) >= self.all.get(&other)) {
                for ends in [&mut self.all, &mut self.unreached] {
                    ends.entry(it.partition.clone())
                        .and_modify(|end| *end = committed[&it.partition].min(*end));
                }
            }
        }
        self.unreached.retain(|_, end| *end > 0);
    }

    /// Lets go of each topic's last partition if it has drained and been freed, since nobody will reach its end.
    async fn forget_freed(&mut self, admin: &Admin) -> Result<()> {
        let mut lasts = HashMap::new();
        for it in self.unreached.keys() {
            let last = lasts.entry(it.topic.clone()).or_default();
            *last = it.partition.max(*last);
        }
        for (topic, last) in lasts {
            match admin.find_offset(&topic, last, StartAt::Offset(0)).await {
                Err(freed) if freed.code() == ErrorCode::PartitionNotFound => {
                    self.unreached.remove(&TopicPartition::new(&*topic, last));
                }
                found => drop(found?),
            }
        }
        Ok(())
    }

    fn excludes(&self, record: &StoredRecord) -> bool {
        let end = self.all.get(&record.topic_partition());
        end.is_none_or(|&end| record.offset >= end)
    }
}

struct Member<'a> {
    group: &'a str,
    admin: Admin,
    consumer: Consumer,
    output: Output,
    ends: Option<Ends>,
    wanted: usize,
    /// The records in hand are not known to be written out.
    is_writing: bool,
}

pub async fn run(
    group: &str,
    args: &Args,
    options: &ClientArgs,
    stop: &CancellationToken,
) -> Result<()> {
    let client = args.client(options)?;
    let joining = async {
        let ends = look_at_topics(&client.admin(), args).await?;
        let settings = args.member.options().start(args.from);
        let settings = settings.close_timeout(options.timeout.min(LONGEST_CLOSE));
        anyhow::Ok((ends, client.consumer(group, &args.topics, settings).await?))
    };
    let Some((ends, consumer)) = stop.run_until_cancelled(joining).await.transpose()? else {
        return Ok(());
    };
    let mut member = Member {
        group,
        admin: client.admin(),
        consumer,
        output: Output::new(options.json),
        ends,
        wanted: args.count.unwrap_or(usize::MAX),
        is_writing: false,
    };
    let outcome = tokio::select! {
        outcome = member.consume(stop) => outcome,
        () = out_of_time(stop) => Ok(()),
        Ok(()) = output_closed() => Ok(()),
    };
    if member.is_writing && args.member.delivery != Some(Delivery::AtMostOnce) {
        member.consumer.put_back();
    }
    match member.consumer.close().await {
        Err(failure) if outcome.is_ok() && !failure.uncommitted.is_empty() => {
            return Err(failure.into());
        }
        Err(failure) => eprintln!("warning: {failure}"),
        Ok(()) => {}
    }
    outcome
}

/// Warns of topics that do not exist, and finds the ends if they are to be stopped at.
async fn look_at_topics(admin: &Admin, args: &Args) -> Result<Option<Ends>> {
    let mut all = HashMap::new();
    for topic in &args.topics {
        if args.until_end {
            let ends = admin.list_offsets(topic, StartAt::End).await?.into_iter();
            all.extend(ends.map(|end| (TopicPartition::new(&**topic, end.partition), end.offset)));
            continue;
        }
        // An offset stands for itself, so this needs no partition's leader.
        match admin.find_offset(topic, 0, StartAt::Offset(0)).await {
            Err(missing) if missing.code() == ErrorCode::TopicNotFound => {
                eprintln!("warning: {missing} (it will be read once it exists)");
            }
            found => drop(found?),
        }
    }
    all.retain(|_, end| *end > 0);
    let unreached = all.clone();
    Ok(args.until_end.then_some(Ends {
        all,
        unreached,
        seen: HashMap::new(),
    }))
}

impl Member<'_> {
    async fn consume(&mut self, stop: &CancellationToken) -> Result<()> {
        let mut looks = interval(LOOK_INTERVAL);
        let mut stopped = pin!(stop.cancelled());
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let is_reached = |ends: &Ends| ends.unreached.is_empty();
        while self.wanted > 0 && !self.ends.as_ref().is_some_and(is_reached) {
            tokio::select! {
                biased;
                () = &mut stopped => break,
                event = self.consumer.next_event() => self.handle(event?).await?,
                _ = looks.tick(), if self.ends.is_some() => self.look_at_group().await?,
            }
        }
        Ok(())
    }

    async fn look_at_group(&mut self) -> Result<()> {
        let Some(ends) = &mut self.ends else {
            return Ok(());
        };
        let committed = self.admin.committed_offsets(self.group).await?;
        // This member's positions replace the commits, which in at-most-once mode are ahead of what it has printed.
        let reached = HashMap::from_iter(committed.into_iter().chain(self.consumer.positions()));
        // Describing the group asks every partition, so do it only when no offset has moved.
        if reached == ends.seen {
            ends.stop_at_barriers(&self.admin.describe_group(self.group).await?.offsets);
        }
        ends.reach(reached.clone());
        ends.seen = reached;
        ends.forget_freed(&self.admin).await
    }

    async fn handle(&mut self, event: Event) -> Result<()> {
        let (change, partitions) = match event {
            Event::Record(record) => return self.print_from(record).await,
            Event::Assigned(partitions) => ("assigned", partitions),
            Event::Revoked(partitions) => ("revoked", partitions),
            Event::Lost(partitions) => ("lost", partitions),
            _ => return Ok(()),
        };
        let partitions = Vec::from_iter(partitions.iter().map(ToString::to_string)).join(", ");
        eprintln!("{}: partitions {change}: [{partitions}]", self.group);
        Ok(())
    }

    /// Prints a record, and those that came with it.
    async fn print_from(&mut self, first: StoredRecord) -> Result<()> {
        let partition = first.topic_partition();
        let mut position = first.offset;
        let mut next = Some(first);
        self.is_writing = true;
        let is_wanted = |record: &mut _| !self.ends.as_ref().is_some_and(|it| it.excludes(record));
        while let Some(record) = next.take_if(is_wanted) {
            self.output.push(&record)?;
            (position, self.wanted) = (record.offset + 1, self.wanted - 1);
            if self.wanted > 0 && self.output.has_space() {
                next = self.consumer.more();
            }
        }
        self.output.flush().await?;
        if let Some(beyond) = next {
            position = beyond.offset;
            // These fail only if the partition has been lost, and then there is nothing left to hold back.
            let place = StartAt::Offset(position);
            _ = self.consumer.seek(&partition, place).await;
            _ = self.consumer.pause(&partition);
        }
        self.is_writing = false;
        if let Some(ends) = &mut self.ends {
            ends.reach([(partition, position)]);
        }
        Ok(())
    }
}
