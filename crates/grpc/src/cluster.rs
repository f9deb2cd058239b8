//! `ClusterService`.

use millrace_broker::Error;
use millrace_proto::v1::cluster_service_server::ClusterService;
use millrace_proto::v1::{
    BalanceRequest, BalanceResponse, DecommissionRequest, DecommissionResponse, GetRoutesRequest,
    GetRoutesResponse, GetStatusRequest, GetStatusResponse, Node, RecoverRequest, RecoverResponse,
    Route,
};
use millrace_record::NodeId;
use tonic::{Request, Response};

use crate::{Front, Reply, convert};

#[tonic::async_trait]
impl ClusterService for Front {
    async fn get_status(&self, _: Request<GetStatusRequest>) -> Reply<GetStatusResponse> {
        let status = self.0.cluster().status().await;
        let nodes = status.nodes.into_iter().map(|node| Node {
            id: node.id.0,
            address: node.address,
            version: node.version,
            up: node.up,
            leaders: node.leaders,
            replicas: node.replicas,
            rack: node.rack,
            full: node.full,
            leaving: node.leaving,
        });
        Ok(Response::new(GetStatusResponse {
            id: status.id.unwrap_or_default(),
            healthy: status.problems.is_empty(),
            problems: status.problems,
            nodes: nodes.collect(),
            moves: status.moves,
            balancing: status.balancing,
        }))
    }

    async fn balance(&self, _: Request<BalanceRequest>) -> Reply<BalanceResponse> {
        self.0.cluster().balance().await.map_err(convert::status)?;
        Ok(Response::new(BalanceResponse {}))
    }

    async fn decommission(
        &self,
        request: Request<DecommissionRequest>,
    ) -> Reply<DecommissionResponse> {
        let node = request.get_ref().node.ok_or_else(|| {
            convert::status(Error::invalid("the request names no node; set `node`"))
        })?;
        self.0
            .cluster()
            .decommission(NodeId(node))
            .await
            .map_err(convert::status)?;
        Ok(Response::new(DecommissionResponse {}))
    }

    async fn recover(&self, request: Request<RecoverRequest>) -> Reply<RecoverResponse> {
        let lost = request
            .into_inner()
            .lost_nodes
            .into_iter()
            .map(NodeId)
            .collect();
        let restarted = self.0.recover(&lost).await.map_err(convert::status)?;
        Ok(Response::new(RecoverResponse { restarted }))
    }

    async fn get_routes(&self, request: Request<GetRoutesRequest>) -> Reply<GetRoutesResponse> {
        let cluster = self.0.cluster();
        let topic = cluster
            .topic(&request.get_ref().topic, |_| true)
            .await
            .map_err(convert::status)?;
        Ok(Response::new(GetRoutesResponse {
            topic: Some(convert::topic(&topic)),
            routes: self
                .0
                .leaders(&topic)
                .map(|leader| Route {
                    leader: leader.map(|node| node.0),
                })
                .collect(),
            addresses: cluster
                .addresses()
                .into_iter()
                .map(|(node, address)| (node.0, address))
                .collect(),
        }))
    }
}
