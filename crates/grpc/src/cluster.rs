//! `ClusterService`.

use millrace_proto::v1::cluster_service_server::ClusterService;
use millrace_proto::v1::{
    GetRoutesRequest, GetRoutesResponse, GetStatusRequest, GetStatusResponse, Node, Route,
};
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
        });
        Ok(Response::new(GetStatusResponse {
            id: status.id.unwrap_or_default(),
            healthy: status.problems.is_empty(),
            problems: status.problems,
            nodes: nodes.collect(),
        }))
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
