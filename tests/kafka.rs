//! Kafka's protocol on a bare socket, for what real clients cannot be made to send. `interop/kafka` has those clients.

mod classic;
mod commits;
mod frames;
mod late_requests;
mod new_topics;
mod records;
mod writes;

use std::io;
use std::net::SocketAddr;

use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Cluster, Listener, within_deadline};

/// One connection.
pub struct Wire {
    socket: TcpStream,
    sent: i32,
    received: i32,
}

impl Wire {
    pub async fn to(cluster: &Cluster, node: u32) -> Self {
        let address = cluster.ports.address(node, Listener::Kafka);
        Self::connect(address).await.unwrap()
    }

    pub async fn connect(address: SocketAddr) -> io::Result<Self> {
        TcpStream::connect(address).await.map(Self::over)
    }

    pub fn over(socket: TcpStream) -> Self {
        Self {
            socket,
            sent: 0,
            received: 0,
        }
    }

    /// Sends `frame` after its length. The node may have closed the connection already.
    pub async fn write(&mut self, frame: &[u8]) {
        let framed = [&(frame.len() as u32).to_be_bytes(), frame].concat();
        _ = self.socket.write_all(&framed).await;
    }

    /// The next frame, or `None` once the node has closed the connection.
    pub async fn read(&mut self) -> Option<Bytes> {
        within_deadline("the node answers or hangs up", async {
            let mut frame = vec![0; self.socket.read_u32().await.ok()? as usize];
            self.socket.read_exact(&mut frame).await.ok()?;
            Some(frame.into())
        })
        .await
    }

    pub async fn send<R: Request>(&mut self, request: &R, version: i16) {
        self.sent += 1;
        let mut frame = header(R::KEY, version, R::header_version(version));
        (&mut frame[4..]).put_i32(self.sent);
        request.encode(&mut frame, version).unwrap();
        self.write(&frame).await;
    }

    /// The next response, which must answer the oldest request that has had none.
    async fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        let frame = self.read().await.expect("the connection is open");
        self.decode::<R>(frame, version)
    }

    fn decode<R: Request>(&mut self, mut frame: Bytes, version: i16) -> R::Response {
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        self.received += 1;
        assert_eq!(header.unwrap().correlation_id, self.received);
        let response = R::Response::decode(&mut frame, version).unwrap();
        assert!(!frame.has_remaining());
        response
    }

    pub async fn ask<R: Request>(&mut self, request: &R, version: i16) -> R::Response {
        self.try_ask(request, version)
            .await
            .expect("the connection is open")
    }

    /// `None` if the connection closes first.
    pub async fn try_ask<R: Request>(&mut self, request: &R, version: i16) -> Option<R::Response> {
        self.send(request, version).await;
        let frame = self.read().await?;
        Some(self.decode::<R>(frame, version))
    }
}

fn header(key: i16, version: i16, header_version: i16) -> Vec<u8> {
    let header = RequestHeader::default().with_request_api_key(key);
    let (header, mut frame) = (header.with_request_api_version(version), Vec::new());
    header.encode(&mut frame, header_version).unwrap();
    frame
}
