//! Nodes on small file systems of their own. Making those needs `unshare` and user namespaces.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use millrace_client::NewTopic;
use rustix::fs::{FallocateFlags, fallocate, statvfs};

use super::*;

/// A tmpfs that lasts as long as the process that has it mounted.
struct Disk {
    path: PathBuf,
    _holder: Process,
}

impl Disk {
    async fn of(mebibytes: u32) -> Self {
        let mount = format!(
            "mkdir disk && mount -t tmpfs -o size={mebibytes}m disk disk && echo /proc/$$/cwd/disk && cat"
        );
        let holder = shell(r#"unshare --map-root-user --mount sh -c "$MOUNT""#)
            .env("MOUNT", mount)
            .spawn();
        Self {
            path: holder.printed_lines(1).await.text().trim().into(),
            _holder: holder,
        }
    }

    /// Takes every last byte at once, as another program might. The node may take some between the look and the grab.
    async fn fill(&self) {
        let file = fs::File::create(self.path.join("filler")).unwrap();
        let mut bytes = u64::MAX;
        eventually("the disk is filled", async || {
            // A grab that fails fills the disk for a moment. The next must not take the ballast that this gave up.
            let left = statvfs(&self.path).unwrap();
            bytes = bytes.min(left.f_bavail * left.f_frsize);
            fallocate(&file, FallocateFlags::empty(), 0, bytes).map_err(|it| it.to_string())
        })
        .await;
    }

    fn free(&self) {
        fs::remove_file(self.path.join("filler")).unwrap();
    }
}

struct Small {
    cluster: Cluster,
    disks: Vec<Disk>,
}

impl Small {
    async fn start(mebibytes: [u32; 3]) -> Self {
        let mut small = Self {
            cluster: Cluster::unstarted(3).await,
            disks: Vec::new(),
        };
        // The default, which is more than these disks hold.
        small
            .cluster
            .set(&["journal.file.bytes=64MiB", "raft.log.bytes=1KiB"]);
        for (id, size) in (1..).zip(mebibytes) {
            small.disks.push(Disk::of(size).await);
            small.launch(id);
        }
        small.cluster.healthy().await;
        small.cluster.api(1).create("log", 3).await;
        small.cluster.api(1).create("bulk", 1).await;
        small
    }

    fn launch(&mut self, id: u32) {
        let folder = self.disks[id as usize - 1]
            .path
            .join("node")
            .display()
            .to_string();
        self.cluster
            .launch_as(id, self.cluster.serve(id, &[("--data-dir", &folder)]));
    }

    async fn full_nodes(&self) -> Vec<u32> {
        let nodes = self.cluster.api(3).status().await.nodes;
        nodes.iter().filter(|it| it.full).map(|it| it.id).collect()
    }

    /// Writes 256 KiB, and returns the error if it was refused.
    async fn write(&self, topic: &str) -> Option<v1::Error> {
        let request = to_partition(topic, 0, vec![record(vec![7; 256 << 10])]);
        self.cluster.api(3).produce(request).await.err()
    }

    /// Writes until a majority is full, and returns how many records were acknowledged.
    async fn write_until_full(&self, topic: &str) -> u64 {
        let mut stored = 0;
        let error = eventually("the disks are full", async || {
            let error = self.write(topic).await;
            stored += u64::from(error.is_none());
            error
                .filter(|it| it.code() == v1::ErrorCode::DiskFull)
                .ok_or("room".into())
        })
        .await;
        assert!(error.retriable && error.outcome() == v1::Outcome::NothingStored);
        assert_mentions(&error.message, &["disk", "delete"]);
        stored
    }

    async fn until_writable(&self, topic: &str) {
        eventually("writes are taken again", async || {
            require(self.write(topic).await, Option::is_none)
        })
        .await;
    }
}

#[tokio::test]
async fn one_disk_fills_and_then_all_and_deleting_a_topic_brings_writes_back() {
    let mut small = Small::start([40, 64, 64]).await;
    let load = Load::paced(&small.cluster, "log", 1).await;
    let mut stored = 0;
    eventually("node 1 is full", async || {
        stored += u64::from(small.write("bulk").await.is_none());
        require(small.full_nodes().await, |full| full == &[1])
    })
    .await;
    small
        .cluster
        .api(3)
        .status_when("it leads nothing", |it| it.nodes[0].leaders == 0)
        .await;
    load.advance(20).await;
    let ledger = load.finish().await;

    stored += small.write_until_full("bulk").await;
    eventually("a majority is full", async || {
        require(small.full_nodes().await, |full| full.len() >= 2)
    })
    .await;
    small
        .cluster
        .cli("consume log --group workers --count 1")
        .succeeds()
        .await;
    for id in 1..=3 {
        small.cluster.kill(id);
        small.launch(id);
    }
    small.cluster.api(3).status().await;
    assert_eq!(
        small.cluster.api(3).read("bulk").await[0].len() as u64,
        stored
    );
    ledger.assert_stored(&small.cluster.api(3)).await;

    small
        .cluster
        .cli("topic delete bulk --yes")
        .succeeds()
        .await;
    small.cluster.healthy().await;
    ledger.assert_stored(&small.cluster.api(1)).await;
    small.until_writable("log").await;
}

#[tokio::test]
async fn retention_frees_full_disks_and_a_follower_that_stopped_appending() {
    let small = Small::start([32, 48, 48]).await;
    small.write_until_full("bulk").await;
    let change = ConfigChange::new().set("retention.bytes", "1MiB");
    small
        .cluster
        .client()
        .admin()
        .alter_topic("bulk", change)
        .await
        .unwrap();
    small.cluster.healthy().await;
    small.until_writable("bulk").await;
}

#[tokio::test]
async fn disks_that_another_program_fills_to_the_last_byte_stop_no_node() {
    let mut small = Small::start([48, 48, 48]).await;
    for _ in 0..80 {
        assert_eq!(small.write("bulk").await, None);
    }
    let load = Load::paced(&small.cluster, "log", 1).await;
    load.advance(20).await;
    small.disks[0].fill().await;
    eventually("node 1 is full", async || {
        require(small.full_nodes().await, |full| full == &[1])
    })
    .await;
    load.advance(20).await;
    for disk in &small.disks[1..] {
        disk.fill().await;
    }
    small.write_until_full("bulk").await;
    small.cluster.kill(2);
    small.launch(2);
    small.cluster.api(2).status().await;

    let admin = small.cluster.client().admin();
    admin.delete_topic("bulk").await.unwrap();
    load.advance(20).await;
    small.disks.iter().for_each(Disk::free);
    small.cluster.healthy().await;
    admin.create_topic(NewTopic::new("after")).await.unwrap();
    let ledger = load.finish().await;
    for id in 1..=3 {
        ledger.assert_stored(&small.cluster.api(id)).await;
    }
}

#[tokio::test]
async fn a_full_node_that_missed_a_deletion_gets_its_space_back_from_files_that_another_topic_shares()
 {
    let mut small = Small::start([48, 128, 128]).await;
    let mut kept = 0;
    eventually("node 1 is full", async || {
        small.write("bulk").await;
        small.write("bulk").await;
        kept += u64::from(small.write("log").await.is_none());
        require(small.full_nodes().await, |full| full == &[1])
    })
    .await;
    small.cluster.kill(1);
    small.disks[0].fill().await;
    let admin = small.cluster.client().admin();
    admin.delete_topic("bulk").await.unwrap();
    // Enough changes for the metadata's log to move past the deletion.
    for days in 1..200 {
        let change = ConfigChange::new().set("retention.ms", format!("{days}d"));
        admin.alter_topic("log", change).await.unwrap();
    }
    small.launch(1);
    small.cluster.healthy().await;
    assert_eq!(small.cluster.api(1).read("log").await[0].len() as u64, kept);
}

#[tokio::test]
async fn a_full_node_frees_entries_that_it_did_not_know_to_be_committed_and_its_leader_has_purged()
{
    let mut small = Small::start([48, 48, 48]).await;
    let file = small.disks[0].path.join("node/journal/0000000001.journal");
    for _ in 0..4 {
        assert_eq!(small.write("bulk").await, None);
    }
    eventually("node 1 has the records", async || {
        require(file.metadata().unwrap().blocks() * 512, |it| *it > 1 << 20)
    })
    .await;
    small.cluster.kill(1);
    small.disks[0].fill().await;
    for _ in 0..4 {
        small.until_writable("bulk").await;
    }
    // A new term, whose leader has never heard from node 1.
    for id in [2, 3] {
        small.cluster.stop(id).await;
        small.launch(id);
    }
    small.cluster.api(3).status().await;
    for _ in 0..4 {
        small.until_writable("bulk").await;
    }
    small
        .cluster
        .cli("topic trim bulk --partition 0 --before 8 --yes")
        .succeeds()
        .await;
    small.launch(1);
    eventually("node 1 has freed the records", async || {
        require(file.exists(), |exists| !exists)
    })
    .await;
    assert_eq!(small.full_nodes().await, [1]);
    small.disks[0].free();
    small.cluster.healthy().await;
    let [own, other] = [1, 3].map(|id| small.cluster.api(id));
    let left = own.read_range("bulk", 0, 8..12).await;
    assert!(left.len() == 4 && left == other.read_range("bulk", 0, 8..12).await);
}

#[tokio::test]
async fn a_transaction_ends_while_the_disks_are_full() {
    let small = Small::start([40; 3]).await;
    let mut it = Transactor::start(&small.cluster.api(3), "copier").await;
    it.write(0, &["a"]).await.unwrap();
    small.write_until_full("bulk").await;
    eventually("it commits and is read", async || {
        it.clone()
            .end(v1::Verdict::Commit)
            .await
            .map_err(|error| error.message)?;
        require(
            small
                .cluster
                .printed("consume log --partition 0 --until-end")
                .await,
            |it| it == "a\n",
        )
    })
    .await;
}
