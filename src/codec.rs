//! Big-endian numbers and length-prefixed strings: what AMQP and the stored formats are made of.

use bytes::BufMut;

/// The most that a short string holds.
pub const SHORT_MAX: usize = u8::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

/// Reads fields from the front of a slice, without copying them.
#[derive(Clone, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

const TRUNCATED: Malformed = Malformed("a field is cut short");

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(TRUNCATED)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*head)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    pub fn u128(&mut self) -> Result<u128, Malformed> {
        self.array().map(u128::from_be_bytes)
    }

    pub fn short(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u8()?;
        self.take(length.into())
    }

    pub fn long(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    pub fn name(&mut self) -> Result<&'a str, Malformed> {
        str::from_utf8(self.short()?).map_err(|_| Malformed("a name is not UTF-8"))
    }
}

/// Writes the strings that [`Reader`] reads.
pub trait PutStrings: BufMut {
    /// Names and keys are checked against [`SHORT_MAX`] where they enter the program.
    fn put_short(&mut self, value: impl AsRef<[u8]>) {
        let value = value.as_ref();
        let length = value.len().min(SHORT_MAX);
        self.put_u8(length as u8);
        self.put_slice(&value[..length]);
    }

    fn put_long(&mut self, value: impl AsRef<[u8]>) {
        self.put_u32(value.as_ref().len() as u32);
        self.put_slice(value.as_ref());
    }
}

impl<B: BufMut> PutStrings for B {}

/// The longest start of `text` that fits a short string.
pub fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(SHORT_MAX)]
}
