//! AMQP field tables, read in place. Entries that Holdover does not change are copied as bytes.

use bytes::BufMut;

use crate::codec::{Malformed, PutStrings, Reader};

/// How deep tables and arrays may nest in a message that Holdover checks for the broker.
pub const MAX_DEPTH: usize = 64;

/// A value's type tag, and its bytes without any length prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a> {
    pub tag: u8,
    pub data: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub value: Value<'a>,
}

/// The entries of a table, whose outermost level is known to be well formed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Table<'a>(&'a [u8]);

/// The size of a value with this tag, or `None` if it has a length prefix. The tags are RabbitMQ's.
fn width(tag: u8) -> Result<Option<usize>, Malformed> {
    Ok(match tag {
        b'V' => Some(0),
        b't' | b'b' | b'B' => Some(1),
        b's' | b'u' => Some(2),
        b'I' | b'i' | b'f' => Some(4),
        b'D' => Some(5),
        b'l' | b'L' | b'd' | b'T' => Some(8),
        b'S' | b'x' | b'F' | b'A' => None,
        _ => return Err(Malformed("a table value has an unknown type")),
    })
}

impl<'a> Value<'a> {
    pub fn text(data: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { tag: b'S', data: data.as_ref() }
    }

    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let tag = reader.u8()?;
        let data = match width(tag)? {
            Some(width) => reader.take(width)?,
            None => reader.long()?,
        };
        Ok(Self { tag, data })
    }

    /// Writes the value as an item of an array.
    pub fn write(self, out: &mut Vec<u8>) {
        out.put_u8(self.tag);
        match width(self.tag) {
            Ok(None) => out.put_long(self.data),
            _ => out.put_slice(self.data),
        }
    }

    pub fn as_text(self) -> Option<&'a [u8]> {
        (self.tag == b'S').then_some(self.data)
    }

    pub fn as_integer(self) -> Option<i128> {
        let unsigned = || self.data.iter().fold(0, |number, &byte| number << 8 | i128::from(byte));
        match self.tag {
            b'B' | b'u' | b'i' | b'T' => Some(unsigned()),
            b'b' | b's' | b'I' | b'l' | b'L' => {
                let spare_bits = 128 - 8 * self.data.len();
                Some(unsigned() << spare_bits >> spare_bits)
            }
            _ => None,
        }
    }

    pub fn as_number(self) -> Option<f64> {
        let mut reader = Reader(self.data);
        match self.tag {
            b'f' => reader.array().ok().map(|bytes| f32::from_be_bytes(bytes).into()),
            b'd' => reader.array().ok().map(f64::from_be_bytes),
            b'D' => {
                let scale = reader.u8().ok()?;
                let digits = i32::from_be_bytes(reader.array().ok()?);
                Some(f64::from(digits) / 10f64.powi(scale.into()))
            }
            _ => self.as_integer().map(|number| number as f64),
        }
    }

    pub fn as_table(self) -> Option<Table<'a>> {
        (self.tag == b'F').then(|| Table::parse(self.data).ok()).flatten()
    }

    /// The items of an array; nothing for any other value.
    pub fn items(self) -> impl Iterator<Item = Value<'a>> {
        let mut reader = Reader(if self.tag == b'A' { self.data } else { &[] });
        std::iter::from_fn(move || Value::read(&mut reader).ok())
    }

    fn check(self, depth: usize) -> Result<(), Malformed> {
        if !matches!(self.tag, b'F' | b'A') {
            return Ok(());
        }
        if depth > MAX_DEPTH {
            return Err(Malformed("headers are nested more than 64 deep"));
        }
        let mut reader = Reader(self.data);
        while !reader.is_empty() {
            if self.tag == b'F' {
                reader.short()?;
            }
            Value::read(&mut reader)?.check(depth + 1)?;
        }
        Ok(())
    }
}

impl<'a> Entry<'a> {
    pub fn new(name: &'a (impl AsRef<[u8]> + ?Sized), value: Value<'a>) -> Self {
        Self { name: name.as_ref(), value }
    }

    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        Ok(Self { name: reader.short()?, value: Value::read(reader)? })
    }

    pub fn write(self, out: &mut Vec<u8>) {
        out.put_short(self.name);
        self.value.write(out);
    }
}

impl<'a> Table<'a> {
    /// Takes a table without its length prefix. Nested values are stepped over, at any depth.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(bytes);
        while !reader.is_empty() {
            Entry::read(&mut reader)?;
        }
        Ok(Self(bytes))
    }

    /// Checks the nested values too, as the broker does before it accepts a message.
    pub fn check_nested(self) -> Result<(), Malformed> {
        self.entries().try_for_each(|entry| entry.value.check(1))
    }

    pub fn entries(self) -> impl Iterator<Item = Entry<'a>> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || Entry::read(&mut reader).ok())
    }

    /// Like the broker, takes the first of several entries with one name.
    pub fn get(self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.entries().find(|entry| entry.name == name.as_ref()).map(|entry| entry.value)
    }

    pub fn text(self, name: impl AsRef<[u8]>) -> Option<&'a [u8]> {
        self.get(name)?.as_text()
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }
}

/// The bytes of a table with these entries, without a length prefix.
pub fn encode<'a>(entries: impl IntoIterator<Item = Entry<'a>>) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    entries.into_iter().for_each(|entry| entry.write(&mut out));
    out
}

/// The bytes of an array with these items, without a length prefix.
pub fn encode_array<'a>(items: impl IntoIterator<Item = Value<'a>>) -> Vec<u8> {
    let mut out = Vec::new();
    items.into_iter().for_each(|item| item.write(&mut out));
    out
}
