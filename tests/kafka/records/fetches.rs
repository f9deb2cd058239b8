//! How long a fetch waits, how much it gets, and what its session remembers.

use super::*;

#[tokio::test]
async fn a_waiting_fetch_ends_with_the_commit_that_gives_it_enough() {
    let (cluster, mut wire) = with_log(2).await;
    let one = batch("a", Compression::None, None).len();
    wire.send(&fetch([0, 1], 0).with_min_bytes(one as i32 + 1), VERSION)
        .await;
    for partition in [1, 0] {
        cluster.api(1).append("log", partition, &["a"]).await;
    }
    let response = wire.receive::<FetchRequest>(VERSION).await;
    let sizes = response.responses[0]
        .partitions
        .iter()
        .map(|it| it.records.as_ref().unwrap().len());
    assert_eq!(Vec::from_iter(sizes), [one, one]);
}

#[tokio::test]
async fn a_fetch_too_small_for_any_batch_gets_one_and_every_partition_of_a_session_has_its_turn() {
    let (cluster, mut wire) = with_log(3).await;
    cluster.api(1).deal("log", 3, 0..6).await;
    let request = fetch(0..3, 0).with_max_bytes(1).with_session_epoch(0);
    let id = wire.ask(&request, VERSION).await.session_id;
    for (epoch, turn) in (1..).zip([0, 1, 2, 0]) {
        let next = request
            .clone()
            .with_session_id(id)
            .with_session_epoch(epoch);
        let mut partitions = wire.fetched(&next).await;
        partitions.retain(|it| !it.records.as_ref().unwrap().is_empty());
        assert_eq!(
            Vec::from_iter(partitions.iter().map(|it| it.partition_index)),
            [turn]
        );
        assert_eq!(
            Batch::parse(partitions.remove(0).records.unwrap())
                .unwrap()
                .record_count(),
            1
        );
    }
}

#[tokio::test]
async fn a_sessions_idle_partitions_still_tell_of_writes_trims_and_deletion() {
    let (cluster, mut wire) = with_log(3).await;
    let first = fetch(0..3, 0).with_max_wait_ms(0).with_session_epoch(0);
    let id = wire.ask(&first, VERSION).await.session_id;
    let mut epoch = 0;
    let mut next = |partitions: Range<i32>, offset| {
        epoch += 1;
        let request = fetch(partitions, offset).with_session_id(id);
        request.with_session_epoch(epoch)
    };
    let api = cluster.api(1);
    for partition in [2, 0] {
        let idle = wire.ask(&next(0..0, 0).with_max_wait_ms(0), VERSION).await;
        assert_eq!(idle.responses, []);
        let waiting = next(0..0, 0);
        let writing = api.append("log", partition as u32, &["a"]);
        let told = tokio::join!(wire.fetched(&waiting), writing).0;
        let told = told
            .iter()
            .map(|it| (it.partition_index, it.high_watermark));
        assert_eq!(Vec::from_iter(told), [(partition, 1)]);
        let moved_on = next(partition..partition + 1, 1).with_max_wait_ms(0);
        assert_eq!(wire.ask(&moved_on, VERSION).await.responses, []);
    }

    let admin = cluster.client().admin();
    admin.trim_topic("log", 2, 1).await.unwrap();
    let told = wire.fetched(&next(0..0, 0).with_max_wait_ms(0)).await;
    let told = told
        .iter()
        .map(|it| (it.partition_index, it.log_start_offset));
    assert_eq!(Vec::from_iter(told), [(2, 1)]);

    api.delete("log", "").await.unwrap();
    let told = wire.fetched(&next(0..0, 0)).await;
    let codes = Vec::from_iter(told.iter().map(|it| it.error_code));
    assert_eq!(codes, [ResponseError::UnknownTopicOrPartition.code(); 3]);
}

#[tokio::test]
async fn a_fetch_session_is_told_only_of_changes_and_ends_when_it_is_too_large() {
    let (cluster, mut wire) = with_log(3).await;
    let first = fetch(0..3, 0).with_max_wait_ms(0).with_session_epoch(0);
    let opened = wire.ask(&first, VERSION).await;
    assert_eq!(opened.responses[0].partitions.len(), 3);
    let next = |partitions: Range<i32>, epoch| {
        let request = fetch(partitions, 0).with_session_id(opened.session_id);
        request.with_session_epoch(epoch)
    };
    cluster.api(1).append("log", 2, &["a"]).await;
    let changed = wire.fetched(&next(0..0, 1)).await;
    assert_eq!(
        Vec::from_iter(changed.iter().map(|it| it.partition_index)),
        [2]
    );

    let too_many = wire.ask(&next(3..70_000, 2), VERSION).await;
    assert_eq!(
        too_many.error_code,
        ResponseError::FetchSessionIdNotFound.code()
    );
    let without = wire.ask(&next(0..70_000, 0), VERSION).await;
    assert_eq!(
        (without.session_id, without.responses[0].partitions.len()),
        (0, 70_000)
    );
}
