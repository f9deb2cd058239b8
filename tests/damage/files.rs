//! Every kind of file of one node, damaged in every way.

use fastrand::Rng;

use super::*;

const VICTIM: u32 = 2;

/// A cluster whose folders have every kind of file.
struct Aged {
    cluster: Cluster,
    count: u64,
    rng: Rng,
}

impl Aged {
    async fn new() -> Self {
        let mut cluster = Cluster::unstarted(3).await;
        cluster.set(&["journal.file.bytes=256KiB", "scrub.bytes.per.second=1GiB"]);
        cluster.launch_all().await;
        cluster.api(1).create("log", 1).await;
        Self {
            cluster,
            count: 0,
            rng: Rng::with_seed(1),
        }
    }

    /// Writes until the victim has files of this kind.
    async fn grow(&mut self, kind: usize) {
        let (api, dir) = (self.cluster.api(1), self.cluster.data_dir(VICTIM));
        eventually("there is such a file", async || {
            append_markers(&api, self.count..self.count + 4).await;
            self.count += 4;
            require(files_by_kind(&dir), |kinds| !kinds[kind].1.is_empty())
        })
        .await;
    }

    /// Damages up to `count` files of each of these kinds.
    fn strike(&mut self, how: Rot, kinds: &[usize], count: usize) -> bool {
        let files = files_by_kind(&self.cluster.data_dir(VICTIM));
        let strike = |&kind: &usize| {
            let mut paths = files[kind].1.clone();
            self.rng.shuffle(&mut paths);
            paths
                .iter()
                .filter_map(|path| how.strike(path, &mut self.rng))
                .take(count)
                .count()
        };
        kinds.iter().map(strike).sum::<usize>() > 0
    }

    async fn finish(mut self) {
        assert_holds(&mut self.cluster, VICTIM, &markers(self.count)).await;
    }
}

const KINDS: [usize; 6] = [0, 1, 2, 3, 4, 5];

async fn each_kind_and_then_all_at_once_are_repaired(how: Rot, is_clean: bool) {
    let mut aged = Aged::new().await;
    let rounds = KINDS.chunks(1).map(|kind| (kind, 1));
    for (kinds, count) in rounds.chain([(&KINDS[..], 1), (&KINDS[..], usize::MAX)]) {
        // The last file that was seen may have been reclaimed before the node stopped.
        loop {
            aged.grow(kinds[kinds.len() - 1]).await;
            match is_clean {
                true => aged.cluster.stop(VICTIM).await,
                false => aged.cluster.kill(VICTIM),
            }
            let is_struck = aged.strike(how, kinds, count);
            aged.cluster.launch(VICTIM);
            until_repaired(&mut aged.cluster, VICTIM).await;
            if is_struck {
                break;
            }
        }
    }
    aged.finish().await;
}

#[tokio::test]
async fn flipped_bytes_are_repaired_after_a_stop() {
    each_kind_and_then_all_at_once_are_repaired(Rot::Flip, true).await;
}

#[tokio::test]
async fn flipped_bytes_are_repaired_after_a_crash() {
    each_kind_and_then_all_at_once_are_repaired(Rot::Flip, false).await;
}

#[tokio::test]
async fn truncated_files_are_repaired_after_a_stop() {
    each_kind_and_then_all_at_once_are_repaired(Rot::Truncate, true).await;
}

#[tokio::test]
async fn truncated_files_are_repaired_after_a_crash() {
    each_kind_and_then_all_at_once_are_repaired(Rot::Truncate, false).await;
}

#[tokio::test]
async fn deleted_files_are_repaired_after_a_stop() {
    each_kind_and_then_all_at_once_are_repaired(Rot::Delete, true).await;
}

#[tokio::test]
async fn deleted_files_are_repaired_after_a_crash() {
    each_kind_and_then_all_at_once_are_repaired(Rot::Delete, false).await;
}

#[tokio::test]
async fn a_running_node_finds_damage_that_nobody_reads_and_stays_itself() {
    let mut aged = Aged::new().await;
    let identity = aged.cluster.data_dir(VICTIM).join("identity");
    let before = std::fs::read(&identity).unwrap();
    for how in Rot::ALL {
        aged.grow(5).await;
        assert!(aged.strike(how, &KINDS, usize::MAX));
        until_repaired(&mut aged.cluster, VICTIM).await;
    }
    assert_eq!(std::fs::read(identity).unwrap(), before);
    aged.finish().await;
}

#[tokio::test]
async fn check_names_each_damaged_file_with_its_remedy_and_changes_nothing() {
    let mut cluster = with_markers(1, 3).await;
    let dir = cluster.data_dir(1);
    check(&cluster, 1)
        .exits(1)
        .await
        .complains_of(&["stop it first"]);
    millrace("check .")
        .exits(1)
        .await
        .complains_of(&["not a node's data folder"]);
    millrace("check nowhere")
        .exits(1)
        .await
        .complains_of(&["nowhere"]);
    cluster.stop(1).await;
    assert_mentions(
        millrace("check").arg(&dir).succeeds().await.text(),
        &["is sound"],
    );

    let contents = async || {
        let script = shell(r#"find "$DIR" -type f ! -name ballast | sort | xargs cksum"#);
        script.env("DIR", &dir).succeeds().await.stdout
    };
    for (name, remedy) in [
        ("identity", "rewrite"),
        ("checkpoints/identity", "rewrite"),
        ("checkpoints/b", "rewrite"),
        ("sled/db", "rewrite"),
        ("journal/0000000001.journal", "fetch"),
    ] {
        let (path, mut rng) = (dir.join(name), Rng::with_seed(1));
        let sound = std::fs::read(&path).unwrap();
        for how in Rot::ALL {
            how.strike(&path, &mut rng).unwrap();
            let before = contents().await;
            assert_eq!(remedies(&cluster, 1).await, [remedy], "{how:?} of {name}");
            let printed = millrace("check").arg(&dir).exits(1).await;
            assert_mentions(printed.text(), &[name.trim_end_matches("/db")]);
            assert_eq!(contents().await, before);
            std::fs::write(&path, &sound).unwrap();
        }
    }
    std::fs::remove_dir_all(dir.join("checkpoints")).unwrap();
    assert_eq!(remedies(&cluster, 1).await, ["refill"]);
    cluster
        .serve(1, &[])
        .exits(1)
        .await
        .complains_of(&["checkpoints", "--join"]);
    assert!(set_aside(&cluster, 1).is_empty());
}
