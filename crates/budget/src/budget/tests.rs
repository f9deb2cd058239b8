use futures_util::FutureExt;
use tokio::task::JoinSet;
use tokio::time::advance;

use super::feeds::{ASSURED_FEEDS, FULL_FEEDS, MAX_FEEDS};
use super::receive_budget::{ASSURED_CALLS, MAX_CALLS};
use super::unread::STALLED_AFTER;
use super::window::{ASSURED_BYTES, MAX_UNREAD_BYTES};
use super::*;

const MIB: usize = 1 << 20;
const LIMIT: usize = 128 * MIB;

/// Reads 1 MiB at a time until shed, takes each response after `pause`, and counts the responses in `taken`.
async fn read(budget: Arc<Budget>, pause: Duration, taken: Arc<AtomicUsize>) {
    let (send_budget, _, shed) = budget.open(Instant::now());
    let reading = async {
        loop {
            let turn = send_budget.turn(MIB, 3 * MIB).await;
            let _unsent = send_budget.hold(turn.bytes);
            drop(turn);
            sleep(pause).await;
            send_budget.sent(MIB);
            taken.fetch_add(1, Relaxed);
        }
    };
    shed.run_until_cancelled(reading).await;
}

#[tokio::test(start_paused = true)]
async fn a_stalled_crowd_is_shed_within_the_limit_and_holds_up_no_live_reader() {
    let (budget, mut live, mut crowd) = (Budget::new(LIMIT, LIMIT), JoinSet::new(), JoinSet::new());
    let shedder = budget.clone();
    live.spawn(async move {
        let check = |_| assert!(shedder.admission.unsent() <= LIMIT);
        match shedder.keep(check).await {}
    });
    let mut start = |pause_ms| {
        let (pause, taken) = (Duration::from_millis(pause_ms), Arc::default());
        live.spawn(read(budget.clone(), pause, Arc::clone(&taken)));
        taken
    };
    // The slower reader has shown, before the crowd comes, that it pauses for longer than a stranger may.
    let (early, slow, slower) = (start(10), start(2_000), start(5_000));
    sleep(Duration::from_secs(6)).await;
    for _ in 0..1_000 {
        let pause = Duration::from_secs(3_600);
        crowd.spawn(read(budget.clone(), pause, Arc::default()));
    }
    sleep(Duration::from_millis(500)).await;
    let (late, before) = (start(10), early.load(Relaxed));
    sleep(Duration::from_secs(2)).await;
    assert!(early.load(Relaxed) - before >= 190);
    assert!(late.load(Relaxed) >= 160);

    // By now the crowd is no longer young, and a new connection does not wait at all.
    sleep(Duration::from_secs(1)).await;
    let (send_budget, ..) = budget.open(Instant::now());
    assert!(send_budget.turn(MIB, MIB).now_or_never().is_some());

    sleep(Duration::from_secs(90)).await;
    let shed = std::iter::from_fn(|| crowd.try_join_next()).count();
    assert!((1_000 - LIMIT / 2 / MIB..1_000).contains(&shed), "{shed}");
    assert!(live.try_join_next().is_none());
    assert!(slow.load(Relaxed) > 10 && slower.load(Relaxed) > 5);
}

#[tokio::test]
async fn one_connection_has_few_reads_at_once_and_a_quarter_of_the_budget() {
    let (send_budget, ..) = Budget::new(LIMIT, LIMIT).open(Instant::now());
    let turn = || send_budget.turn(MIB, MIB).now_or_never();
    let turns: Vec<_> = std::iter::from_fn(turn).take(100).collect();
    assert_eq!(turns.len(), 4);
    let unsent = send_budget.hold(LIMIT / 4);
    drop(turns);
    assert!(turn().is_none());
    drop(unsent);
    assert!(turn().is_some());
}

#[tokio::test(start_paused = true)]
async fn silent_writers_are_shed_before_a_greedier_one_that_is_sending() {
    let budget = Budget::new(LIMIT, LIMIT);
    let write = |mebibytes| {
        let (_, receive_budget, shed) = budget.open(Instant::now());
        (receive_budget.hold(mebibytes * MIB), shed)
    };
    let silent = [0, 10, 30].map(write);
    advance(2 * SILENT_WRITER).await;
    let sending = write(100);
    let is_shed = silent.each_ref().map(|(_, shed)| shed.is_cancelled());
    assert_eq!(is_shed, [false, false, true]);
    assert!(!sending.1.is_cancelled());
    let last = write(40);
    assert!(sending.1.is_cancelled() && !last.1.is_cancelled());
}

#[tokio::test]
async fn at_the_limit_on_calls_only_connections_that_have_many_are_refused() {
    let budget = Budget::new(LIMIT, LIMIT);
    let open_all = |receive_budget: &ReceiveBudget| {
        Vec::from_iter(std::iter::from_fn(|| receive_budget.open_call().ok()))
    };
    let (greedy, modest) = (budget.open(Instant::now()).1, budget.open(Instant::now()).1);
    let many = open_all(&greedy);
    assert_eq!(many.len(), MAX_CALLS);
    assert_eq!(open_all(&modest).len(), ASSURED_CALLS);
    drop(many);
    assert_eq!(open_all(&modest).len(), MAX_CALLS);
}

#[tokio::test]
async fn at_the_limit_on_partitions_only_connections_that_have_many_get_no_more() {
    let budget = Budget::new(LIMIT, LIMIT);
    let [mut greedy, mut modest] = [(); 2].map(|()| budget.open(Instant::now()).1.feeds());
    assert!(greedy.admit(MAX_FEEDS).is_ok() && greedy.resize(FULL_FEEDS).is_ok());
    assert!(modest.admit(ASSURED_FEEDS + 1).is_err() && modest.admit(ASSURED_FEEDS).is_ok());
    assert!(greedy.resize(MAX_FEEDS + 1).is_err() && greedy.resize(MAX_FEEDS).is_ok());
    assert!(modest.resize(ASSURED_FEEDS + 1).is_err() && modest.resize(ASSURED_FEEDS).is_ok());
    assert!(greedy.resize(MAX_FEEDS).is_ok() && greedy.resize(MAX_FEEDS - 1).is_ok());
    drop(greedy);
    assert!(modest.admit(MAX_FEEDS).is_ok() && modest.resize(MAX_FEEDS).is_ok());
}

fn is_read(unread: &Unread) -> bool {
    let readable = std::future::poll_fn(|context| unread.poll_budget(context));
    readable.now_or_never().is_some()
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_on_unread_bytes_live_connections_wait_and_stalled_ones_are_shed() {
    let budget = Budget::new(LIMIT, LIMIT);
    let send = |bytes| {
        let (_, receive_budget, shed) = budget.open(Instant::now());
        let unread = receive_budget.unread();
        unread.add(bytes);
        (unread.behind(), unread, shed)
    };
    let greediest = MAX_UNREAD_BYTES - 16 * MIB;
    let all = [greediest, MIB, 16 * MIB, ASSURED_BYTES - 1].map(send);
    let [_, _, live, _] = all.each_ref().map(|(_, unread, _)| unread);
    let are_read = all.each_ref().map(|(_, unread, _)| is_read(unread));
    assert_eq!(are_read, [false, false, false, true]);
    advance(2 * STALLED_AFTER).await;
    live.take(1);
    budget.review_unread(&budget.accounts());
    let are_shed = all.each_ref().map(|(.., shed)| shed.is_cancelled());
    assert_eq!(are_shed, [true, false, false, false]);
    live.take(16 * MIB - 1);
    assert!(is_read(live));
    drop(all);
    assert_eq!(budget.unread.load(Relaxed), 0);
}

#[tokio::test(start_paused = true)]
async fn the_unread_bytes_of_calls_that_have_ended_hold_up_nothing() {
    let budget = Budget::new(LIMIT, LIMIT);
    let (_, receive_budget, shed) = budget.open(Instant::now());
    let unread = receive_budget.unread();
    unread.add(MAX_UNREAD_BYTES);
    assert!(!is_read(&unread));
    budget.review_unread(&budget.accounts());
    assert!(is_read(&unread) && !shed.is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn a_connection_has_not_stalled_while_its_write_waits_for_the_node() {
    let budget = Budget::new(LIMIT, LIMIT);
    let (_, receive_budget, shed) = budget.open(Instant::now());
    let unread = receive_budget.unread();
    let _behind = unread.behind();
    unread.add(MAX_UNREAD_BYTES);
    assert!(!is_read(&unread));
    let is_shed_later = async || {
        advance(2 * STALLED_AFTER).await;
        budget.review_unread(&budget.accounts());
        shed.is_cancelled()
    };
    assert!(!unread.excusing(is_shed_later()).await);
    assert!(is_shed_later().await);
}
