//! A node finds out whether its peers are gone without a login to them.

use super::Locked;
use crate::harness::*;
use crate::storm::machine::Machine;

#[tokio::test]
async fn a_locked_node_that_is_cut_off_does_not_give_up_nodes_that_answer_clients() {
    let mut locked = Locked::unstarted(3, true).await.launched().await;
    locked.cluster.stop(3).await;
    let port = |id| locked.cluster.ports.address(id, Listener::Peer).port();
    let dead_ends = [1, 2].map(|id| (port(id), port(5)));
    let machine = Machine::new(&locked.cluster.data_dir(3), dead_ends.into());
    let serve = locked.with_certificate(locked.cluster.serve(3, &[]), ".", 3);
    locked.cluster.launch_as(3, machine.host(serve));

    let refusal = locked.client_of(3, "admin").admin().recover(&[1, 2]).await;
    let refusal = refusal.unwrap_err().to_string();
    assert_mentions(&refusal, &["is running", "answers clients"]);
}
