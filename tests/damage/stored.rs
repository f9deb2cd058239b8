//! Batches that were damaged before an earlier release stored them, so that their frames' checksums hold.

use std::fs;

use millrace_proto::v1::ErrorCode;
use millrace_record::checksum;

use super::*;

const HEADER_BYTES: usize = 44;

/// Changes `text` in a stopped node's journal, and gives its frames the checksums to match. See docs/format.md.
fn store_damaged(cluster: &Cluster, id: u32, text: &str) {
    let dir = cluster.data_dir(id);
    let identity = fs::read_to_string(dir.join("identity")).unwrap();
    let incarnation = (identity.lines()).find_map(|line| line.strip_prefix("incarnation "));
    let salt = u128::from_str_radix(&incarnation.unwrap().replace('-', ""), 16).unwrap();
    let mut changes = 0;
    for entry in fs::read_dir(dir.join("journal")).unwrap() {
        let path = entry.unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        let Some(at) = (bytes.windows(text.len())).position(|it| it == text.as_bytes()) else {
            continue;
        };
        let number: u64 = path.file_stem().unwrap().to_str().unwrap().parse().unwrap();
        let file = number | u64::from(path.extension().unwrap() == "kept") << 31;
        let signature = |bytes: &[u8], start: usize| {
            let position = (file << 32 | start as u64).to_le_bytes();
            let header = &bytes[start + 4..start + HEADER_BYTES];
            checksum([&salt.to_be_bytes()[..], &position, header]).to_le_bytes()
        };
        let is_frame = |&start: &usize| bytes[start..start + 4] == signature(&bytes, start);
        let start = (0..at - HEADER_BYTES).rfind(is_frame).unwrap();
        let length = |at| u32::from_le_bytes(*bytes[start + at..].first_chunk().unwrap()) as usize;
        let body = start + HEADER_BYTES..start + HEADER_BYTES + length(12) + length(16);
        bytes[at] ^= 1;
        let body_checksum = checksum([&bytes[body]]).to_le_bytes();
        bytes[start + 4..start + 8].copy_from_slice(&body_checksum);
        let header_checksum = signature(&bytes, start);
        bytes[start..start + 4].copy_from_slice(&header_checksum);
        fs::write(path, bytes).unwrap();
        changes += 1;
    }
    assert!(changes > 0, "{text:?} is not in {}", dir.display());
}

#[tokio::test]
async fn check_finds_a_batch_that_was_stored_damaged_and_the_node_repairs_it_unread() {
    let mut cluster = with_markers(3, 5).await;
    cluster.stop_all().await;
    store_damaged(&cluster, 2, &marker(2));
    assert_eq!(remedies(&cluster, 2).await, ["fetch"]);
    cluster.launch_all().await;
    until_repaired(&mut cluster, 2).await;
    assert_holds(&mut cluster, 2, &markers(5)).await;
}

#[tokio::test]
async fn a_batch_that_every_node_stored_damaged_is_refused_and_a_new_disk_gets_the_rest() {
    let mut cluster = with_markers(3, 5).await;
    cluster.stop_all().await;
    for id in cluster.ids() {
        store_damaged(&cluster, id, &marker(2));
        cluster.launch(id);
    }
    let refuses_it = async |api: &Api| {
        let refusal = eventually("every replica has been asked", async || {
            require(api.fetch(fetch_request("log", 0, 2)).await, |it| {
                !it.as_ref()
                    .is_err_and(|error| error.code() == ErrorCode::Unavailable)
            })
        });
        let message = assert_refused(refusal.await, ErrorCode::Damaged);
        assert_mentions(&message, &["offsets 2 to 2"]);
    };
    cluster.api(1).status().await;
    refuses_it(&cluster.api(1)).await;

    cluster.wipe(3);
    cluster.launch(3);
    // Only a replica that has all of its rows reports a batch as lost.
    cluster.node(3).logs("no other has supplied them").await;
    let api = cluster.api(3);
    api.partitions_when("log", "all are in sync", |it| it.in_sync.len() == 3)
        .await;
    refuses_it(&api).await;
    cluster.stop_all().await;
    cluster.launch(3);
    api.status().await;
    assert_eq!(values(&api.read_range("log", 0, 0..2).await), markers(2));
    assert_eq!(
        values(&api.read_range("log", 0, 3..5).await),
        markers(5)[3..]
    );
}
