//! Topics of one or two replicas, on a node that loses its folder.

use millrace_proto::v1::ErrorCode;

use super::*;
use crate::storm::rig::Rig;

const WRITE_HEADER_BYTES: usize = 32;
const FRAME_HEADER_BYTES: usize = 44;

/// Where the frame starts that holds byte `at` of a journal file. Other replicas' frames may precede it in its write.
fn frame_around(file: &[u8], at: usize) -> usize {
    let length = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap()) as usize;
    let after = |it: &usize| Some(it + FRAME_HEADER_BYTES + length(it + 12) + length(it + 16));
    let magic = file[..at].windows(4).rposition(|it| it == b"MRJW").unwrap();
    let first = magic - 4 + WRITE_HEADER_BYTES;
    let starts = std::iter::successors(Some(first), after);
    starts.take_while(|&it| it <= at).last().unwrap()
}

/// Writes markers to `solo` and crashes its node, with some bytes inverted in the header of the last frame but two.
/// Returns how many markers there are.
pub async fn crash_with_a_bad_header(cluster: &mut Cluster, holder: u32, bad: Range<usize>) -> u64 {
    let (dir, mut count) = (cluster.data_dir(holder), 0);
    // The first round leaves records that a checkpoint has. The last is one in which the crash comes before the next.
    loop {
        append_markers(&cluster.api(holder), "solo", count..count + 5).await;
        count += 5;
        cluster.kill(holder);
        let (path, sound, at) = find_in_journal(&dir, &marker(count - 3)).unwrap();
        let (mut bytes, header) = (sound.clone(), at / 4096 * 4096 + WRITE_HEADER_BYTES);
        bad.clone().for_each(|it| bytes[header + it] ^= 0xff);
        fs::write(&path, bytes).unwrap();
        let report = millrace("check --json").arg(&dir).exits(1).await;
        if count > 5 && report.text().contains("refill") {
            return count;
        }
        fs::write(&path, sound).unwrap();
        cluster.bring_back(holder).await;
        cluster.stop(holder).await;
        cluster.bring_back(holder).await;
    }
}

pub async fn with_solo() -> (Cluster, u32) {
    let cluster = Cluster::start(3).await;
    create(&cluster, "solo", 1, 1).await;
    let holder = holders(&cluster, "solo", 0).await[0];
    (cluster, holder)
}

/// Waits until a node has decided to keep the folder that it has set aside.
pub async fn assert_is_kept(cluster: &Cluster, id: u32) {
    let api = cluster.api(id);
    api.status_when("the folder is kept", |status| {
        status.warnings.iter().any(|it| it.contains("damaged-"))
    })
    .await;
    assert!(set_aside(cluster, id)[0].join("journal").exists());
}

#[tokio::test]
async fn one_bad_byte_in_a_header_loses_no_record_of_a_lone_replica_even_with_a_recover() {
    let (mut cluster, holder) = with_solo().await;
    let count = crash_with_a_bad_header(&mut cluster, holder, 21..22).await;
    cluster.launch(holder);
    cluster.node(holder).logs("has been moved to").await;
    let [other, _] = cluster.others(holder);
    // It is refused if the node comes up just then, and must do no harm either way.
    let recover = millrace("cluster recover --yes").env("MILLRACE_SERVERS", cluster.address(other));
    recover.spawn().ends().await;
    cluster.healthy().await;
    append_markers(&cluster.api(other), "solo", count..count + 1).await;
    assert_eq!(records(&cluster, "solo").await, in_place(0..count + 1));
    assert_is_kept(&cluster, holder).await;
}

#[tokio::test]
async fn a_header_that_is_gone_costs_a_lone_replica_one_batch_and_no_offset_is_given_out_twice() {
    let (mut cluster, holder) = with_solo().await;
    let count = crash_with_a_bad_header(&mut cluster, holder, 0..44).await;
    cluster.bring_back(holder).await;
    let next = cluster.api(holder).append("solo", 0, &["new"]).await;
    cluster.kill(holder);
    cluster.bring_back(holder).await;

    let mut before = records(&cluster, "solo").await;
    let (offsets, after): (Vec<_>, Vec<_>) = before.drain(count as usize - 3..).unzip();
    assert_eq!(before, in_place(0..count - 3));
    assert_eq!(after, [marker(count - 2), marker(count - 1), "new".into()]);
    assert!(offsets[0] >= count && offsets[2] == next, "{offsets:?}");
    assert_is_kept(&cluster, holder).await;
}

#[tokio::test]
async fn a_node_whose_disk_is_not_mounted_rejoins_and_its_lone_replica_returns_with_the_disk() {
    let (mut cluster, holder) = with_solo().await;
    let [other, _] = cluster.others(holder);
    let api = cluster.api(other);
    create(&cluster, "pairs", 3, 2).await;
    append_markers(&api, "solo", 0..70).await;
    api.deal("pairs", 3, 0..6).await;
    let (dir, disk) = (cluster.data_dir(holder), cluster.data_dir(4));
    cluster.stop(holder).await;
    fs::rename(&dir, &disk).unwrap();
    cluster.launch(holder);

    let status = api.status_when("only the lone replica is missing", |it| {
        it.nodes.iter().all(|it| it.up) && it.moves == Some(1)
    });
    let problems = status.await.problems.join("\n");
    assert_mentions(&problems, &["solo", "earlier data folder"]);
    let early = api.produce(to_partition("solo", 0, text_records(&["early"])));
    assert_refused(early.await, ErrorCode::Unavailable);
    api.deal("pairs", 3, 6..9).await;
    assert_eq!(api.end_offsets("pairs").await, [3, 3, 3]);

    cluster.stop(holder).await;
    fs::remove_dir_all(&dir).unwrap();
    fs::rename(&disk, &dir).unwrap();
    cluster.bring_back(holder).await;
    append_markers(&api, "solo", 70..71).await;
    assert_eq!(records(&cluster, "solo").await, in_place(0..71));
    assert_eq!(
        cluster.api(holder).read_values("pairs").await,
        [["0", "3", "6"], ["1", "4", "7"], ["2", "5", "8"]]
    );
}

#[tokio::test]
async fn each_node_of_two_is_refilled_from_the_other() {
    let mut cluster = Cluster::start(2).await;
    create(&cluster, "log", 1, 2).await;
    for (id, numbers) in [(1, 0..3), (2, 3..6)] {
        append_markers(&cluster.api(id), "log", numbers).await;
        cluster.wipe(id);
        cluster.bring_back(id).await;
    }
    assert_eq!(records(&cluster, "log").await, in_place(0..6));
}

#[tokio::test]
async fn a_recover_that_gives_up_a_majority_salvages_a_damaged_nodes_lone_replica() {
    let (mut cluster, holder) = with_solo().await;
    let [survivor, dead] = cluster.others(holder);
    let count = crash_with_a_bad_header(&mut cluster, holder, 21..22).await;
    cluster.kill(dead);
    cluster.launch(holder);
    cluster.node(holder).logs("waiting to join").await;
    cluster
        .recover(survivor, &[holder.min(dead), holder.max(dead)])
        .await;
    cluster.api(survivor).leader("solo").await;
    assert_eq!(records(&cluster, "solo").await, in_place(0..count));
    assert_is_kept(&cluster, holder).await;
}

#[tokio::test]
async fn a_recover_takes_a_lone_replica_past_a_damaged_entry_and_keeps_the_batches_after_it() {
    // Until the crash comes before a checkpoint has the entry as applied, as it nearly always does.
    let cluster = loop {
        let mut cluster = Cluster::start_with(1, &["scrub.bytes.per.second=1GiB"]).await;
        cluster.api(1).create("log", 1).await;
        cluster.stop(1).await;
        cluster.bring_back(1).await;
        append_markers(&cluster.api(1), "log", 0..5).await;
        cluster.kill(1);
        garble(&cluster.data_dir(1), &marker(2));
        cluster.launch(1);
        let api = cluster.api(1);
        let status = api.status_when("the damage is reported", |status| {
            let mut problems = status.problems.iter();
            problems.any(|it| it.contains("its copy of") || it.contains("topic discard"))
        });
        if status.await.problems.join("").contains("its copy of") {
            break cluster;
        }
    };
    cluster.recover(1, &[]).await;
    cluster.healthy().await;
    let mut before = records(&cluster, "log").await;
    let (offsets, after): (Vec<_>, Vec<_>) = before.drain(2..).unzip();
    assert_eq!(before, in_place(0..2));
    assert_eq!(after, [marker(3), marker(4)]);
    assert!(offsets[0] >= 5, "{offsets:?}");
}

#[tokio::test]
async fn a_lone_replica_is_salvaged_though_its_topic_has_been_given_more_and_holds_up_no_move() {
    let mut cluster = Cluster::start_with(3, &["max.moves=1"]).await;
    create(&cluster, "solo", 1, 1).await;
    let holder = holders(&cluster, "solo", 0).await[0];
    let api = cluster.api(cluster.others(holder)[0]);
    append_markers(&api, "solo", 0..5).await;
    let (dir, disk) = (cluster.data_dir(holder), cluster.data_dir(4));
    cluster.stop(holder).await;
    create(&cluster, "other", 1, 1).await;
    fs::rename(&dir, &disk).unwrap();
    cluster.launch(holder);
    api.status_when("only the lone replica is missing", |it| {
        it.nodes.iter().all(|it| it.up) && it.moves == Some(1)
    })
    .await;

    // The command goes on waiting for its moves.
    let _altering = ["solo", "other"].map(|topic| {
        let line = format!("topic alter {topic} --replicas 3");
        cluster.cli(&line).spawn()
    });
    api.partitions_when("other", "it has grown", |it| it.in_sync.len() == 3)
        .await;
    cluster.stop(holder).await;
    fs::remove_dir_all(&dir).unwrap();
    fs::rename(&disk, &dir).unwrap();
    cluster.bring_back(holder).await;
    api.partitions_when("solo", "it has grown", |it| it.in_sync.len() == 3)
        .await;
    assert_eq!(records(&cluster, "solo").await, in_place(0..5));
}

#[tokio::test]
async fn the_survivor_of_two_acknowledges_no_record_until_it_has_refilled_the_other() {
    let settings = ["raft.log.bytes=64KiB", "catch.up.bytes.per.second=32KiB"];
    let mut cluster = Cluster::start_with(3, &settings).await;
    create(&cluster, "pair", 1, 2).await;
    let pair = holders(&cluster, "pair", 0).await;
    let (api, filler) = (cluster.api(pair[0]), "x".repeat(20_000));
    for _ in 0..100 {
        api.append("pair", 0, &[&filler]).await;
    }
    cluster.wipe(pair[1]);
    cluster.launch(pair[1]);
    api.status_when("the refill is under way", |status| {
        let mut problems = status.problems.iter();
        problems.any(|it| it.contains("pair") && it.contains("writes wait"))
    })
    .await;
    let early = api.produce(to_partition("pair", 0, text_records(&["early"])));
    let refusal = assert_refused(early.await, ErrorCode::Unavailable);
    assert_mentions(&refusal, &["being refilled"]);
    assert_eq!(api.end_offsets("pair").await, [100]);

    cluster.set(&["catch.up.bytes.per.second=1GiB"]);
    cluster.stop(pair[1]).await;
    cluster.bring_back(pair[1]).await;
    append_markers(&api, "pair", 100..101).await;
}

#[tokio::test]
async fn a_folder_that_was_set_aside_supplies_the_batch_that_its_peer_has_lost_and_is_deleted() {
    let mut cluster = Cluster::start(3).await;
    create(&cluster, "pair", 1, 2).await;
    let pair = holders(&cluster, "pair", 0).await;
    append_markers(&cluster.api(1), "pair", 0..5).await;
    let admin = cluster.client().admin();
    admin.trim_topic("pair", 0, 0).await.unwrap();
    cluster.stop_all().await;
    garble(&cluster.data_dir(pair[0]), &marker(2));
    fs::create_dir(cluster.data_dir(pair[1]).join("damaged.new")).unwrap();
    cluster.set(&["scrub.bytes.per.second=1GiB"]);
    cluster.ids().for_each(|id| cluster.launch(id));
    cluster.node(pair[1]).logs("has been deleted").await;
    cluster.healthy().await;
    assert_eq!(records(&cluster, "pair").await, in_place(0..5));
}

#[tokio::test]
async fn a_folder_that_has_been_salvaged_is_erased_in_time() {
    let (mut cluster, holder) = with_solo().await;
    append_markers(&cluster.api(holder), "solo", 0..5).await;
    cluster.stop(holder).await;
    fs::create_dir(cluster.data_dir(holder).join("damaged.new")).unwrap();
    cluster.bring_back(holder).await;
    assert_is_kept(&cluster, holder).await;
    cluster.stop(holder).await;
    cluster.set(&["erase.within.ms=2s"]);
    cluster.bring_back(holder).await;
    cluster.node(holder).logs("has been deleted").await;
    assert!(set_aside(&cluster, holder).is_empty());
    assert_eq!(records(&cluster, "solo").await, in_place(0..5));
}

#[tokio::test]
async fn a_clock_that_leaps_ahead_does_not_cut_a_salvaged_folders_stay_short() {
    let mut rig = Rig::start(3, &[]).await;
    create(&rig.cluster, "solo", 1, 1).await;
    let holder = holders(&rig.cluster, "solo", 0).await[0];
    append_markers(&rig.cluster.api(holder), "solo", 0..5).await;
    rig.cluster.stop(holder).await;
    fs::create_dir(rig.cluster.data_dir(holder).join("damaged.new")).unwrap();
    rig.launch(holder);
    let api = rig.cluster.api(holder);
    let until_left = async |words: &str| {
        let says = |it: &String| it.contains(words);
        api.status_when(words, |it| it.warnings.iter().any(says))
            .await;
    };
    until_left("within 12 h").await;
    rig.set(holder, |it| it.clock_ahead_seconds = 7 * 24 * 3600);
    for other in rig.cluster.others(holder) {
        rig.set(other, |it| it.clock_ahead_seconds = 2 * 3600);
    }
    until_left("within 10 h").await;
    assert_is_kept(&rig.cluster, holder).await;
}

#[tokio::test]
async fn a_cluster_of_one_loses_nothing_to_a_wrong_byte_in_a_header() {
    let mut cluster = Cluster::start_with(1, &["scrub.bytes.per.second=1GiB"]).await;
    create(&cluster, "solo", 1, 1).await;
    let count = crash_with_a_bad_header(&mut cluster, 1, 21..22).await;
    // This one lies before the last checkpoint.
    let (path, mut bytes, at) = find_in_journal(&cluster.data_dir(1), &marker(1)).unwrap();
    let frame = frame_around(&bytes, at);
    bytes[frame + 21] ^= 0xff;
    fs::write(path, bytes).unwrap();
    cluster.launch(1);
    cluster.node(1).logs("nothing is needed from").await;
    cluster.healthy().await;
    assert_eq!(records(&cluster, "solo").await, in_place(0..count));
}

#[tokio::test]
async fn reading_to_the_end_prints_the_partitions_that_have_a_leader_and_fails_for_the_other() {
    let mut cluster = Cluster::start(3).await;
    create(&cluster, "solo", 3, 1).await;
    cluster.api(1).deal("solo", 3, 0..3).await;
    let down = holders(&cluster, "solo", 1).await[0];
    cluster.kill(down);
    let consume = cluster.cli("consume solo --until-end --timeout 5s");
    let output = consume.exits(1).await;
    output.complains_of(&["partition 1"]);
    let mut printed = Vec::from_iter(output.text().lines());
    printed.sort_unstable();
    assert_eq!(printed, ["0", "2"]);
}
