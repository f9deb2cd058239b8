//! When certificates are valid. rustls checks that, but does not say.

use std::time::SystemTime;

use rustls::pki_types::CertificateDer;
use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, BERReader, BERReaderSeq, Tag};

/// When a node's certificate stops being accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expiry {
    /// When the node's own certificate expires.
    pub node: SystemTime,
    /// The earliest among the CAs above it, as far as the node's files have them.
    pub ca: Option<SystemTime>,
}

/// The fields of an X.509 certificate (RFC 5280, section 4.1) that say who signed it, and for how long.
pub struct Certificate {
    issuer: Vec<u8>,
    subject: Vec<u8>,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

impl Certificate {
    pub fn parse(der: &CertificateDer) -> Option<Self> {
        let whole = |parts: &mut BERReaderSeq| {
            let certificate = parts.next().read_sequence(Self::read_signed_part)?;
            skip_rest(parts).map(|()| certificate)
        };
        yasna::parse_ber(der, |reader| reader.read_sequence(whole)).ok()
    }

    fn read_signed_part(fields: &mut BERReaderSeq) -> ASN1Result<Self> {
        let _version =
            fields.read_optional(|it| it.read_tagged(Tag::context(0), |it| it.read_u8()))?;
        let _serial_number = fields.next().read_der()?;
        let _algorithm = fields.next().read_der()?;
        let issuer = fields.next().read_der()?;
        let (not_before, not_after) = fields
            .next()
            .read_sequence(|times| Ok((time(times.next())?, time(times.next())?)))?;
        let subject = fields.next().read_der()?;
        skip_rest(fields)?;
        Ok(Self {
            issuer,
            subject,
            not_before,
            not_after,
        })
    }

    /// `others` may have CAs that have nothing to do with this certificate, and those do not count.
    pub fn expiry(&self, others: &[CertificateDer]) -> Expiry {
        let mut others = Vec::from_iter(others.iter().filter_map(Self::parse));
        let mut issuer = self.issuer.clone();
        let mut ends = Vec::new();
        // A CA that was renewed may be there twice.
        while let Some(ca) = others
            .extract_if(.., |it| it.subject == issuer)
            .max_by_key(|it| it.not_after)
        {
            ends.push(ca.not_after);
            issuer = ca.issuer;
        }
        Expiry {
            node: self.not_after,
            ca: ends.into_iter().min(),
        }
    }
}

fn time(reader: BERReader) -> ASN1Result<SystemTime> {
    Ok(match reader.lookahead_tag()? {
        TAG_UTCTIME => (*reader.read_utctime()?.datetime()).into(),
        _ => (*reader.read_generalized_time()?.datetime()).into(),
    })
}

fn skip_rest(fields: &mut BERReaderSeq) -> ASN1Result<()> {
    while fields.read_optional(|it| it.read_der())?.is_some() {}
    Ok(())
}
