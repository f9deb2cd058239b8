//! Calls in bare HTTP/2, which can stop where a library would go on.

use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// A connection whose window the node has opened.
pub async fn connect(address: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let greeting = [
        &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
        &frame(SETTINGS, 0, 0, &[]),
    ];
    socket.write_all(&greeting.concat()).await.unwrap();
    read_through(&mut socket, WINDOW_UPDATE).await;
    socket.write_all(&frame(SETTINGS, 1, 0, &[])).await.unwrap();
    socket
}

/// Reads the node's frames, up to one of this kind.
pub async fn read_through(socket: &mut TcpStream, kind: u8) {
    loop {
        let mut head = [0; 9];
        socket.read_exact(&mut head).await.unwrap();
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        let mut payload = vec![0; length as usize];
        socket.read_exact(&mut payload).await.unwrap();
        if head[3] == kind {
            return;
        }
    }
}

/// Begins a call to a service's method.
pub fn call(stream: u32, method: &str) -> Vec<u8> {
    let path = format!("/millrace.v1.{method}");
    // HPACK for POST, http, and a literal path.
    let headers = [&[0x83, 0x86, 0x04, path.len() as u8], path.as_bytes()].concat();
    frame(HEADERS, 4, stream, &headers)
}

fn prefix(stream: u32, length: usize) -> Vec<u8> {
    let prefix = [&[0], &(length as u32).to_be_bytes()[..]].concat();
    frame(DATA, 0, stream, &prefix)
}

pub fn message(stream: u32, message: &impl Message) -> Vec<u8> {
    let bytes = message.encode_to_vec();
    [prefix(stream, bytes.len()), frame(DATA, 0, stream, &bytes)].concat()
}

/// 3.2 MB of a message of 4 MB.
pub fn half_a_message(stream: u32) -> Vec<u8> {
    let part = frame(DATA, 0, stream, &[7; 16_000]).repeat(200);
    [prefix(stream, 4_000_000), part].concat()
}
