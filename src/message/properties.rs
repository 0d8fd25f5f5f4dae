//! A message's properties, kept as bytes so that what is not text survives.

use bytes::BufMut;

use super::table::Table;
use crate::codec::{Malformed, PutStrings, Reader};

/// The properties of the class `basic`, in wire order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    ContentType,
    ContentEncoding,
    Headers,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
    ClusterId,
}

impl Property {
    pub const ALL: [Self; 14] = {
        use Property::*;
        [
            ContentType,
            ContentEncoding,
            Headers,
            DeliveryMode,
            Priority,
            CorrelationId,
            ReplyTo,
            Expiration,
            MessageId,
            Timestamp,
            Type,
            UserId,
            AppId,
            ClusterId,
        ]
    };

    fn flag(self) -> u16 {
        0x8000 >> self as u16
    }
}

/// Each property's bytes, without any length prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Properties<'a>([Option<&'a [u8]>; Property::ALL.len()]);

impl<'a> Properties<'a> {
    /// Takes the flags and the property list of a content header.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(bytes);
        let flags = reader.u16()?;
        let mut properties = Self::default();
        for property in Property::ALL.into_iter().filter(|property| flags & property.flag() != 0) {
            properties.0[property as usize] = Some(match property {
                Property::Headers => reader.long()?,
                Property::DeliveryMode | Property::Priority => reader.take(1)?,
                Property::Timestamp => reader.take(8)?,
                _ => reader.short()?,
            });
        }
        if flags & 0b11 != 0 || !reader.is_empty() {
            return Err(Malformed("the content header has unknown properties"));
        }
        Ok(properties)
    }

    pub fn get(&self, property: Property) -> Option<&'a [u8]> {
        self.0[property as usize]
    }

    /// The headers; an empty table if there are none.
    pub fn headers(&self) -> Result<Table<'a>, Malformed> {
        Table::parse(self.get(Property::Headers).unwrap_or_default())
    }

    #[must_use]
    pub fn with(mut self, property: Property, value: impl Into<Option<&'a [u8]>>) -> Self {
        self.0[property as usize] = value.into();
        self
    }

    pub fn encode(&self) -> Vec<u8> {
        let present = || Property::ALL.into_iter().filter_map(|property| Some((property, self.get(property)?)));
        let mut out = Vec::with_capacity(present().map(|(_, value)| value.len() + 4).sum::<usize>() + 2);
        out.put_u16(present().map(|(property, _)| property.flag()).sum());
        for (property, value) in present() {
            match property {
                Property::Headers => out.put_long(value),
                Property::DeliveryMode | Property::Priority | Property::Timestamp => out.put_slice(value),
                _ => out.put_short(value),
            }
        }
        out
    }
}
