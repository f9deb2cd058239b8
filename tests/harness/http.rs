//! One HTTP request on a connection of its own, with exactly the headers that a test gives.

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Cluster, Listener, within_deadline};

#[derive(Debug, Default)]
pub struct Answer {
    /// 0 if there was no answer.
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// The value of a series, named with its labels.
    pub fn metric(&self, series: &str) -> Option<f64> {
        self.body
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}

impl Cluster {
    /// `line` is a method and a path, and then any JSON.
    pub async fn http(&self, id: u32, line: &str, headers: &[&str]) -> Answer {
        let (address, words) = (
            self.ports.address(id, Listener::Http),
            Vec::from_iter(line.splitn(3, ' ')),
        );
        let body = words.get(2).unwrap_or(&"");
        let defaults = [
            format!("host: {address}"),
            "content-type: application/json".into(),
        ];
        let is_given = |default: &str| {
            headers
                .iter()
                .any(|it| it.split(':').next() == default.split(':').next())
        };
        let all = defaults
            .iter()
            .map(|it| &**it)
            .filter(|it| !is_given(it))
            .chain(headers.iter().copied());
        let all = String::from_iter(all.map(|it| format!("{it}\r\n")));
        let request = format!(
            "{} {} HTTP/1.1\r\n{all}connection: close\r\ncontent-length: {}\r\n\r\n{body}",
            words[0],
            words[1],
            body.len()
        );
        let exchange = async {
            let mut socket = TcpStream::connect(address).await.ok()?;
            socket.write_all(request.as_bytes()).await.ok()?;
            // A node that refuses without reading the body resets the connection after its answer.
            let mut bytes = Vec::new();
            _ = socket.read_to_end(&mut bytes).await;
            let (head, body) = str::from_utf8(&bytes).ok()?.split_once("\r\n\r\n")?;
            Some(Answer {
                status: head.get(9..12)?.parse().ok()?,
                head: head.into(),
                body: body.into(),
            })
        };
        within_deadline("the node answers", exchange)
            .await
            .unwrap_or_default()
    }
}
