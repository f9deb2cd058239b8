//! Other users of the machine can read nothing of a node's.

use std::path::Path;

use super::*;

/// What group or others have any right to.
async fn open_to_others(dir: &Path) -> String {
    let find =
        shell(r#"find "$DIR" -ignore_readdir_race -perm /077 ! -name 'node-?.pem' ! -name ca.pem"#);
    find.env("DIR", dir).succeeds().await.text().into()
}

#[tokio::test]
async fn folders_and_files_are_private_under_any_umask_and_so_become_those_that_exist() {
    let mut cluster = Cluster::unstarted(1).await;
    let dir = cluster.data_dir(1);
    let serve = |cluster: &Cluster| cluster.serve(1, &[]).after("umask 022");
    cluster.launch_as(1, serve(&cluster));
    cluster.healthy().await;
    cluster.api(1).create("log", 1).await;
    cluster.stop(1).await;
    assert_eq!(open_to_others(&dir).await, "");

    let loosen = r#"cd "$DIR" && cp -r journal damaged-0 && touch theirs && chmod -R go+rX ."#;
    shell(loosen).env("DIR", &dir).succeeds().await;
    cluster.launch_as(1, serve(&cluster));
    cluster.api(1).status().await;
    cluster.stop(1).await;
    assert_eq!(
        open_to_others(&dir).await.trim(),
        dir.join("theirs").to_str().unwrap()
    );

    let keys = dir.with_file_name("tls");
    let create = millrace("tls create 1=localhost --dir").arg(&keys);
    create.after("umask 022").succeeds().await;
    assert_eq!(open_to_others(&keys).await, "");
}
