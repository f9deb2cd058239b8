//! Reads a request's header.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::ApiKey;
use millrace_broker::Access;
use millrace_metrics::METRICS;

use crate::apis::{APIS, Api};
use crate::call::{Call, Client};
use crate::fault::Fault;
use crate::frame::Envelope;

const MAX_CLIENT_ID_BYTES: usize = 255;
const MAX_HEADER_TAGS: usize = 100;

/// A request whose header has been read.
pub struct Request {
    pub api: &'static Api,
    pub envelope: Envelope,
    /// Shortened, and without control characters.
    pub client_id: String,
    /// Missing for an ApiVersions request that is too new to be read.
    pub body: Option<Bytes>,
}

impl Request {
    pub fn parse(frame: Bytes) -> Result<Self, Fault> {
        let mut fixed = frame.get(..8).ok_or(Fault::CutShort)?;
        let key = fixed.get_i16();
        let version = fixed.get_i16();
        let correlation_id = fixed.get_i32();
        let api = APIS.iter().find(|api| api.key as i16 == key);
        let api = api.ok_or(Fault::Unsupported(key, version))?;
        let mut request = Self {
            api,
            envelope: Envelope {
                key: api.key,
                version,
                correlation_id,
            },
            client_id: String::new(),
            body: None,
        };
        if !api.versions.contains(&version) {
            request.envelope.version = 0;
            return (api.key == ApiKey::ApiVersions)
                .then_some(request)
                .ok_or(Fault::Unsupported(key, version));
        }
        let mut rest = &frame[8..];
        let length = rest.try_get_i16().or(Err(Fault::CutShort))?;
        let client_id = String::from_utf8_lossy(take(&mut rest, length.max(0) as usize)?);
        let printable = client_id.chars().filter(|it| !it.is_control());
        request.client_id = printable.collect();
        let end = request.client_id.floor_char_boundary(MAX_CLIENT_ID_BYTES);
        request.client_id.truncate(end);
        if api.key.request_header_version(version) >= 2 {
            skip_tagged_fields(&mut rest)?;
        }
        request.body = Some(frame.slice(frame.len() - rest.len()..));
        Ok(request)
    }

    /// Counts the request, and returns what its handler needs.
    pub fn into_call(
        self,
        client: &Arc<Client>,
        access: Access,
    ) -> (Call, &'static Api, Option<Bytes>) {
        METRICS.kafka_requests.inc();
        let call = Call {
            client: client.clone(),
            access,
            envelope: self.envelope,
            client_id: self.client_id,
            caught_up: Default::default(),
        };
        (call, self.api, self.body)
    }
}

fn take<'a>(rest: &mut &'a [u8], length: usize) -> Result<&'a [u8], Fault> {
    rest.split_off(..length).ok_or(Fault::CutShort)
}

fn skip_tagged_fields(rest: &mut &[u8]) -> Result<(), Fault> {
    let varint = |rest: &mut &[u8]| prost::decode_length_delimiter(rest).or(Err(Fault::CutShort));
    let count = varint(rest)?;
    if count > MAX_HEADER_TAGS {
        return Err(Fault::TooManyFields);
    }
    for _ in 0..count {
        let _tag = varint(rest)?;
        let size = varint(rest)?;
        take(rest, size)?;
    }
    Ok(())
}
