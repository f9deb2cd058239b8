//! Walks a request before it is decoded.
//!
//! The decoder reserves whatever length an array claims, so a few bytes could abort the process. After this walk every
//! array is known to be as long as it says, and their number is bounded.

use bytes::Buf;

use crate::frame::Fault;

/// One field of a request, as far as its size goes.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    /// This many bytes.
    Fixed(usize),
    Text,
    Blob,
    /// An array of values.
    List(&'static Field),
    /// An array of structures.
    Table(&'static [Field]),
    Struct(&'static [Field]),
    /// A structure after a byte that says whether it is there.
    Maybe(&'static [Field]),
    /// Only from the first version to the second.
    In(i16, i16, &'static Field),
    /// The tagged fields that the decoder knows, from tag 0 on. It reads those without regard to their stated size.
    Tags(&'static [Field]),
}

pub const I8: Field = Field::Fixed(1);
pub const I16: Field = Field::Fixed(2);
pub const I32: Field = Field::Fixed(4);
pub const I64: Field = Field::Fixed(8);
pub const UUID: Field = Field::Fixed(16);

pub const fn since(version: i16, field: &'static Field) -> Field {
    Field::In(version, i16::MAX, field)
}

pub const fn until(version: i16, field: &'static Field) -> Field {
    Field::In(0, version, field)
}

pub struct Walk<'a> {
    pub rest: &'a [u8],
    pub version: i16,
    /// Lengths are compact, and structures end with tagged fields.
    pub is_flexible: bool,
    /// How many more array elements and tagged fields there may be.
    pub parts: usize,
}

impl<'a> Walk<'a> {
    pub fn structure(&mut self, fields: &[Field]) -> Result<(), Fault> {
        fields.iter().try_for_each(|field| self.field(field))?;
        if !self.is_flexible {
            return Ok(());
        }
        let known = match fields.last() {
            Some(Field::Tags(known)) => *known,
            _ => &[],
        };
        let count = self.varint()?;
        for _ in 0..self.count(count)? {
            let (tag, size) = (self.varint()?, self.varint()?);
            let after = self.rest.len().checked_sub(size).ok_or(Fault::CutShort)?;
            self.field(known.get(tag).unwrap_or(&Field::Fixed(size)))?;
            if self.rest.len() != after {
                return Err(Fault::Malformed(
                    "a tagged field is not as long as it says".into(),
                ));
            }
        }
        Ok(())
    }

    /// A string or an array of bytes. Null counts as empty.
    pub fn bytes(&mut self, is_text: bool) -> Result<&'a [u8], Fault> {
        let length = self.length(is_text)?;
        self.take(length)
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Fault> {
        self.rest.split_off(..length).ok_or(Fault::CutShort)
    }

    fn field(&mut self, field: &Field) -> Result<(), Fault> {
        match *field {
            Field::Fixed(length) => self.take(length).map(drop),
            Field::Text => self.bytes(true).map(drop),
            Field::Blob => self.bytes(false).map(drop),
            Field::List(element) => {
                let length = self.length(false)?;
                (0..self.count(length)?).try_for_each(|_| self.field(element))
            }
            Field::Table(fields) => {
                let length = self.length(false)?;
                (0..self.count(length)?).try_for_each(|_| self.structure(fields))
            }
            Field::Struct(fields) => self.structure(fields),
            Field::Maybe(fields) if self.take(1)? == [1] => self.structure(fields),
            Field::In(first, last, field) if (first..=last).contains(&self.version) => {
                self.field(field)
            }
            Field::Maybe(_) | Field::In(..) | Field::Tags(_) => Ok(()),
        }
    }

    fn count(&mut self, count: usize) -> Result<usize, Fault> {
        self.parts = self.parts.checked_sub(count).ok_or(Fault::TooManyParts)?;
        Ok(count)
    }

    /// The decoder refuses any negative length but that of null.
    fn length(&mut self, is_text: bool) -> Result<usize, Fault> {
        let length = match (self.is_flexible, is_text) {
            (true, _) => return Ok(self.varint()?.saturating_sub(1)),
            (false, true) => self.take(2)?.get_i16().into(),
            (false, false) => self.take(4)?.get_i32(),
        };
        Ok(length.max(0) as usize)
    }

    /// As the decoder reads it: five bytes at most, of which the bits past 32 are dropped.
    fn varint(&mut self) -> Result<usize, Fault> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let byte = self.take(1)?[0];
            value |= u32::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        Ok(value as usize)
    }
}
