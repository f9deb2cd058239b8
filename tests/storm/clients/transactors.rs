//! Transactional producers that commit, abort, crash and walk away, and whose old requests keep arriving.

mod protocols;

use std::collections::VecDeque;

use millrace_client::{Record, TransactionOptions};

pub use self::protocols::Protocol;
use self::protocols::{Answer, HeldUp, Holder, Line, Request, Step};
use super::*;
use crate::storm::checker::Kind;
use crate::storm::ledger::{Deal, Entry, Fate, LEDGER, PAGES};

const TIMEOUT: Duration = Duration::from_secs(3);
/// How many requests of ended transactions are kept to be sent again.
const STALE_REQUESTS: usize = 10;

pub fn group_of(producer: u32) -> String {
    format!("ledger-{producer}")
}

/// The Rust client, which is producer 0. The others have the numbers of their protocols.
pub async fn library(stage: Arc<Stage>) {
    let (number, options) = (0, TransactionOptions::default().timeout(TIMEOUT));
    let mut producer = loop {
        match stage
            .library
            .transactional_producer(&format!("library-{}", fastrand::u32(..)), options.clone())
            .await
        {
            Ok(producer) => break producer,
            Err(_) => pause().await,
        }
    };
    for deal in (0..).map(|count| (number, count)) {
        let (is_calm, records) = (stage.calm.is_cancelled(), fastrand::u32(1..4));
        let mut transaction = producer.begin().await.expect("the last one is resolved");
        stage.ledger.lock().begin(deal, records);
        for (page, place) in (0..records).flat_map(|place| PAGES.map(|page| (page, place))) {
            // A failure keeps it from committing.
            _ = transaction
                .send_to(LEDGER, page, Record::new(Entry(deal, place).value()))
                .await;
        }
        pause().await;
        let mut is_committed = None;
        if fastrand::u8(..4) > 0 {
            stage.ledger.lock().settle(deal, Fate::InDoubt);
            is_committed = match transaction.commit().await {
                Err(error) if error.outcome_unknown() => None,
                answer => Some(answer.is_ok()),
            };
        } else {
            drop(transaction);
        }
        let resolved = loop {
            match producer.resolve().await {
                Ok(resolved) => break resolved,
                Err(error) if error.is_retriable() => {}
                Err(error) => {
                    return stage
                        .ledger
                        .lock()
                        .report(Kind::WrongVerdict, error.to_string());
                }
            }
        };
        if is_committed == Some(!resolved) {
            stage
                .ledger
                .lock()
                .report(Kind::WrongVerdict, format!("transaction {deal:?} had both"));
        }
        stage.ledger.lock().settle(
            deal,
            if resolved {
                Fate::Committed
            } else {
                Fate::Aborted
            },
        );
        if is_calm && resolved {
            return;
        }
    }
}

/// One that makes its own requests.
struct Transactor {
    stage: Arc<Stage>,
    line: Line,
    stale: VecDeque<Request>,
    /// The requests of the present transaction, some of them not sent yet.
    fresh: Vec<Request>,
    /// A write that the last commit has overtaken. Until that has its markers, it could rightly still be part of it.
    overtaken: Option<Request>,
    /// An old client's requests of the present transaction that are held up, and those of ended ones.
    held_up: Vec<HeldUp>,
    late: Vec<HeldUp>,
    /// An offset or an end of the present transaction may still be on its way.
    has_stragglers: bool,
}

pub async fn thin(stage: Arc<Stage>, protocol: Protocol) {
    let number = protocol as u32;
    stage.ledger.lock().with_offsets.insert(number);
    let mut it = Transactor {
        line: Line::new(&stage, protocol),
        stage,
        stale: VecDeque::new(),
        fresh: Vec::new(),
        overtaken: None,
        held_up: Vec::new(),
        late: Vec::new(),
        has_stragglers: false,
    };
    let (mut holder, mut id) = (None, format!("{protocol:?}"));
    for deal in (0..).map(|count| (number, count)) {
        let is_calm = it.stage.calm.is_cancelled();
        let present = match holder.take() {
            Some(present) => present,
            None => it.init(&id).await,
        };
        it.stale.extend(it.fresh.drain(..));
        it.late = std::mem::take(&mut it.held_up);
        it.stale
            .drain(..it.stale.len().saturating_sub(STALE_REQUESTS));
        let fate;
        (fate, holder) = it.transact(deal, present).await;
        it.stage.ledger.lock().settle(deal, fate);
        // In the last release, only a new epoch keeps an old client's stragglers out of its next transaction.
        let is_exposed = it.stage.has_release && protocol == Protocol::OldKafka;
        if std::mem::take(&mut it.has_stragglers) && is_exposed {
            holder = None;
        }
        if is_calm && fate == Fate::Committed {
            return;
        }
        if holder.is_none() && fate == Fate::Aborted && fastrand::u8(..4) == 0 {
            // Only its timeout can end what is open, and a late commit must not.
            id = format!("{protocol:?}-{}", deal.1);
            it.fresh.clear();
            it.held_up.clear();
            it.overtaken = None;
        }
    }
}

impl Transactor {
    async fn init(&mut self, id: &str) -> Holder {
        loop {
            match self.line.init(id, TIMEOUT).await {
                Some(holder) => return holder,
                None => pause().await,
            }
        }
    }

    /// Returns the holder for the next, unless it has crashed or been fenced.
    async fn transact(&mut self, deal: Deal, mut holder: Holder) -> (Fate, Option<Holder>) {
        let records = fastrand::u32(1..4);
        self.stage.ledger.lock().begin(deal, records);
        let writes = PAGES
            .map(|page| Step::Write(page, (0..records).map(|place| Entry(deal, place)).collect()));
        let mut is_whole = true;
        for step in writes.into_iter().chain([Step::Offset(deal)]) {
            let request = self.line.request(&mut holder, step);
            is_whole = is_whole && matches!(self.insist(request).await, (Answer::Done(_), _));
            // A transaction opens only once the last has its markers.
            self.stale.extend(
                self.overtaken
                    .take_if(|_| is_whole && self.line.protocol != Protocol::OldKafka),
            );
        }
        if fastrand::u8(..25) == 0 || !is_whole && self.line.protocol == Protocol::OldKafka {
            return (Fate::Aborted, None);
        }
        let commits = is_whole && fastrand::u8(..4) > 0;
        // These are held up on their way, until the transaction has ended.
        let mut after_write = holder.clone();
        let write = Step::Write(fastrand::u32(..2), vec![Entry(deal, records)]);
        let write = self.line.request(&mut after_write, write);
        self.delay(self.line.request(&mut holder, Step::End(!commits)));
        if !commits {
            // The write may be stored ahead of the abort's marker. Other records under its sequence would then pass for
            // a repeat, so no client uses that sequence again in the same epoch.
            if self.delay(write) {
                holder = after_write;
            }
        } else {
            self.overtaken = Some(write);
            self.stage.ledger.lock().settle(deal, Fate::InDoubt);
            match self
                .insist(self.line.request(&mut holder, Step::End(true)))
                .await
            {
                (Answer::Done(next), _) => return (Fate::Committed, Some(next.unwrap_or(holder))),
                (Answer::Aborted, _) => {}
                (Answer::Refused, false) => return (Fate::Aborted, None),
                _ => return (Fate::InDoubt, None),
            }
        }
        match self
            .insist(self.line.request(&mut holder, Step::End(false)))
            .await
        {
            (Answer::Done(next), _) => (Fate::Aborted, Some(next.unwrap_or(holder))),
            _ => (Fate::Aborted, None),
        }
    }

    /// May have a copy of a request arrive after its transaction has ended. Returns whether it has kept one for that.
    fn delay(&mut self, request: Request) -> bool {
        match self.line.protocol {
            Protocol::OldKafka if self.stage.has_release || fastrand::bool() => return false,
            Protocol::OldKafka => self.held_up.push(self.line.hold_up(request)),
            Protocol::Grpc | Protocol::Kafka => self.fresh.push(request),
        }
        true
    }

    /// Sends a request, now and then twice, and between stale ones. Also returns whether an attempt went unanswered.
    async fn insist(&mut self, request: Request) -> (Answer, bool) {
        self.delay(request.clone());
        let mut in_doubt = false;
        for _ in 0..12 {
            if let Some(stale) = fastrand::choice(&self.stale)
                .filter(|_| fastrand::bool())
                .cloned()
            {
                self.line.send(&stale).await;
            }
            for late in Vec::from_iter(self.late.extract_if(.., |_| fastrand::bool())) {
                late.arrive().await;
            }
            match self.line.send(&request).await {
                Answer::Again => {
                    self.has_stragglers |= !matches!(request.1, Step::Write(..));
                    pause().await;
                }
                Answer::Done(_) if fastrand::u8(..8) == 0 => {}
                answer => return (answer, in_doubt),
            }
            in_doubt = true;
        }
        (Answer::Again, true)
    }
}
