//! The commands that a consumer sends one at a time, and repeats on each new stream until they are answered.

use std::collections::{HashSet, VecDeque};

use millrace_proto::v1;
use tokio::sync::oneshot;

use crate::{Error, TopicPartition};

pub type Answer = oneshot::Sender<Result<(), Error>>;

pub enum Command {
    /// An automatic commit has no caller to answer.
    Commit(Vec<v1::GroupOffset>, Option<Answer>),
    Release(Vec<TopicPartition>),
    Leave,
}

#[derive(Default)]
pub struct Commands {
    queue: VecDeque<Command>,
    /// The first command has been sent on the current stream.
    is_sent: bool,
    /// The first command was sent on an earlier stream, and not answered.
    in_doubt: bool,
    /// A lost partition has been taken out of an automatic commit since the first command was sent.
    is_trimmed: bool,
}

impl Commands {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn push(&mut self, command: Command) {
        // Commits that the application has stopped waiting for must not pile up while no node answers.
        let mut is_first = true;
        self.queue.retain(|command| {
            let is_abandoned =
                matches!(command, Command::Commit(_, Some(answer)) if answer.is_closed());
            std::mem::take(&mut is_first) || !is_abandoned
        });
        self.queue.push_back(command);
    }

    /// The next command to send, once the previous command is answered. A release has no answer, so it is done at once.
    pub fn next(&mut self) -> Option<Command> {
        let next = match self.queue.front().filter(|_| !self.is_sent)? {
            Command::Release(_) => return self.queue.pop_front(),
            Command::Commit(offsets, _) => Command::Commit(offsets.clone(), None),
            Command::Leave => Command::Leave,
        };
        (self.is_sent, self.is_trimmed) = (true, false);
        Some(next)
    }

    pub fn has_sent_leave(&self) -> bool {
        self.is_sent && matches!(self.queue.front(), Some(Command::Leave))
    }

    /// The partitions that a waiting commit names.
    pub fn committing(&self) -> HashSet<&v1::TopicPartition> {
        let offsets = self.queue.iter().flat_map(|command| match command {
            Command::Commit(offsets, _) => &offsets[..],
            Command::Release(_) | Command::Leave => &[],
        });
        offsets.flat_map(|offset| &offset.partition).collect()
    }

    /// Takes in the answer to the commit that was sent. It returns the offsets stored, or a refusal that nobody awaits.
    pub fn committed(&mut self, outcome: Result<(), Error>) -> Result<Vec<v1::GroupOffset>, Error> {
        let is_commit = |command: &mut Command| matches!(command, Command::Commit(..));
        if let Err(error) = &outcome {
            let is_own = matches!(self.queue.front(), Some(Command::Commit(_, None)));
            if error.is_retriable() || (is_own && self.is_trimmed) {
                self.in_doubt |= error.outcome_unknown();
                self.is_sent = false;
                return Ok(Vec::new());
            }
        }
        let Some(Command::Commit(offsets, answer)) = self.queue.pop_front_if(is_commit) else {
            return Ok(Vec::new());
        };
        let in_doubt = std::mem::take(&mut self.in_doubt);
        self.is_sent = false;
        let Some(answer) = answer else {
            return outcome.map(|()| offsets);
        };
        let stored = if outcome.is_ok() { offsets } else { Vec::new() };
        _ = answer.send(outcome.map_err(|error| error.with_doubt(in_doubt)));
        Ok(stored)
    }

    /// Takes a lost partition out of the consumer's own commits, or they would be refused whole.
    pub fn forget(&mut self, lost: &v1::TopicPartition) {
        for command in &mut self.queue {
            if let Command::Commit(offsets, None) = command {
                offsets.retain(|offset| offset.partition.as_ref() != Some(lost));
                self.is_trimmed = true;
            }
        }
    }

    /// The stream has ended, and what was sent on it may have been carried out.
    pub fn detach(&mut self) {
        self.in_doubt |= std::mem::take(&mut self.is_sent);
    }

    /// Fails every command. A node that fences a stream has first answered every commit that it carried out on that stream.
    pub fn fail(&mut self, cause: &Error) {
        let mut failed = std::mem::take(self);
        for command in failed.queue {
            let error = cause
                .clone()
                .with_doubt(std::mem::take(&mut failed.in_doubt));
            if let Command::Commit(_, Some(answer)) = command {
                _ = answer.send(Err(error));
            }
        }
    }
}
