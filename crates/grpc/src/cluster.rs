//! `ClusterService`.

use millrace_broker::Error;
use millrace_proto::v1::cluster_service_server::ClusterService;
use millrace_proto::v1::{
    BalanceRequest, BalanceResponse, Boundary, DecommissionRequest, DecommissionResponse,
    GetRoutesRequest, GetRoutesResponse, GetStatusRequest, GetStatusResponse, Node, RecoverRequest,
    RecoverResponse, Route,
};
use millrace_record::NodeId;
use tonic::{Request, Response};

use crate::{Front, Reply, convert, wire};

#[tonic::async_trait]
impl ClusterService for Front {
    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<GetStatusResponse> {
        let access = wire::access(&request)?;
        let status = access.cluster().status().await.map_err(convert::status)?;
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
            warnings: status.warnings,
            nodes: nodes.collect(),
            moves: status.moves,
            balancing: status.balancing,
        }))
    }

    async fn balance(&self, request: Request<BalanceRequest>) -> Reply<BalanceResponse> {
        let access = wire::access(&request)?;
        access.cluster().balance().await.map_err(convert::status)?;
        Ok(Response::new(BalanceResponse {}))
    }

    async fn decommission(
        &self,
        request: Request<DecommissionRequest>,
    ) -> Reply<DecommissionResponse> {
        let access = wire::access(&request)?;
        let node = request.get_ref().node.ok_or_else(|| {
            convert::status(Error::invalid("the request names no node; set `node`"))
        })?;
        let begun = access.cluster().decommission(NodeId(node)).await;
        begun.map_err(convert::status)?;
        Ok(Response::new(DecommissionResponse {}))
    }

    async fn recover(&self, request: Request<RecoverRequest>) -> Reply<RecoverResponse> {
        let access = wire::access(&request)?;
        let lost = request.into_inner().lost_nodes.into_iter().map(NodeId);
        let restarted = access.cluster().recover(&lost.collect()).await;
        let restarted = restarted.map_err(convert::status)?;
        Ok(Response::new(RecoverResponse { restarted }))
    }

    async fn get_routes(&self, request: Request<GetRoutesRequest>) -> Reply<GetRoutesResponse> {
        let access = wire::access(&request)?;
        let topic = access.topics().topic(&request.get_ref().topic).await;
        let topic = topic.map_err(convert::status)?;
        let routes = (0..topic.partitions.len() as u32).map(|partition| {
            let leader = access.topics().leader(&topic, partition);
            let leader = leader.map(|it| it.member.node.0);
            Route { leader }
        });
        let boundaries = topic.barriers().map(|barriers| Boundary {
            barriers: barriers.into(),
        });
        let addresses = access.cluster().addresses().map_err(convert::status)?;
        let addresses = addresses.into_iter().map(|(node, at)| (node.0, at));
        Ok(Response::new(GetRoutesResponse {
            topic: Some(convert::topic(&access, &topic)),
            routes: routes.collect(),
            boundaries: boundaries.collect(),
            addresses: addresses.collect(),
        }))
    }
}
