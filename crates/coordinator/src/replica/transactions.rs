//! What a shard's leader looks for among its transactions, and the producers that wait on it.

use std::time::Duration;

use super::{LONGEST_WATCH, ShardReplica};
use crate::wire::command::Kind;
use crate::wire::transact::Step;
use crate::wire::{Command, Part, Refusal, Reply, Settle, Transaction};

impl ShardReplica {
    /// The commands that abort the transactions whose time has run out.
    ///
    /// They go by the clock, not by timers, or leaders that kept changing would never end one.
    pub fn overdue(&self, now_ms: i64) -> Vec<Command> {
        let state = self.state.read();
        let overdue = state.transactions.unfinished().filter_map(|(name, id)| {
            let open = id
                .open()
                .filter(|it| now_ms.abs_diff(it.started_ms) > id.timeout_ms.into())?;
            Some(Command::about(
                name,
                Kind::transact(Step::Abort(open.serial), 0),
            ))
        });
        overdue.collect()
    }

    /// Up to `limit` commands that remove transactional ids not used since `since_ms`.
    pub fn retirements(&self, since_ms: i64, limit: usize) -> Vec<Command> {
        let state = self.state.read();
        let unused = state
            .transactions
            .ids
            .iter()
            .filter(|(_, id)| id.transaction.is_none() && id.used_ms < since_ms);
        unused
            .take(limit)
            .map(|(name, _)| Command::about(name, Kind::transact(Step::Retire(since_ms), 0)))
            .collect()
    }

    /// The transactions that wait for their markers, of those whose id and serial pass `is_wanted`.
    pub fn endings(
        &self,
        mut is_wanted: impl FnMut(&str, u64) -> bool,
    ) -> Vec<(String, Transaction)> {
        let state = self.state.read();
        let endings = state
            .transactions
            .unfinished()
            .filter_map(|(name, id)| Some((name, id.ending()?)));
        endings
            .filter(|(name, it)| is_wanted(name, it.serial))
            .map(|(name, it)| (name.clone(), it.clone()))
            .collect()
    }

    /// Resolves once a transaction has got its verdict since the last call. It is for one caller.
    pub async fn verdict(&self) {
        self.verdicts.notified().await;
    }

    /// The transactions that have had offsets pending since before `since_ms`, each after its group.
    pub fn long_pending(&self, since_ms: i64) -> Vec<(String, Part)> {
        let state = self.state.read();
        let parts = state.groups.iter().flat_map(|(name, group)| {
            group
                .pending
                .values()
                .filter_map(move |it| Some((name, it.part.as_ref()?)))
        });
        parts
            .filter(|(_, part)| part.time_ms < since_ms)
            .map(|(name, part)| (name.clone(), part.clone()))
            .collect()
    }

    pub(super) async fn settle(&self, name: &str, Settle { wait_ms, enlist }: Settle) -> Reply {
        let settled = async {
            loop {
                let changed = self.queue(name).notified();
                match self.state.read().transactions.ids.get(name) {
                    Some(id) if id.ending().is_some() => {}
                    id => {
                        return id
                            .zip(enlist.as_ref())
                            .and_then(|(id, enlist)| id.has(enlist));
                    }
                }
                changed.await;
            }
        };
        let mut reply = Reply::default();
        match tokio::time::timeout(
            LONGEST_WATCH.min(Duration::from_millis(wait_ms.into())),
            settled,
        )
        .await
        {
            Ok(serial) => reply.serial = serial.unwrap_or(0),
            Err(_) => reply.set_refusal(Refusal::Ending),
        }
        reply
    }
}
