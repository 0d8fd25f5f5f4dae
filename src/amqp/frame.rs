//! Frames: cutting them from a byte stream, and writing them.

use amq_protocol::frame::{AMQPFrame, WriteContext, gen_frame};
use amq_protocol::protocol::{AMQPClass, parse_class};
use bytes::{BufMut, Bytes, BytesMut};

use super::Closed;
use super::method::{self, Method, MethodId};
use crate::codec::{Malformed, PutStrings, Reader, clip};

pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\0\0\x09\x01";
const HEAD_SIZE: usize = 7;
const FRAME_END: u8 = 0xce;
/// What a frame adds to its payload.
pub const OVERHEAD: usize = HEAD_SIZE + 1;
/// What a content header holds before its properties: the class, a weight and the body's size.
const CONTENT_HEAD_SIZE: usize = 12;
/// The smallest `frame_max` that the protocol allows.
pub const MIN_FRAME_MAX: usize = 4096;
/// RabbitMQ's default `frame_max`.
pub const DEFAULT_FRAME_MAX: usize = 131_072;
/// The broker sends a content header whole, even one that it has grown beyond `frame_max`.
pub const BROKER_FRAME_LIMIT: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

/// One frame as it was read, so that it can be passed on unchanged.
#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: Kind,
    pub channel: u16,
    raw: Bytes,
}

impl Frame {
    /// Cuts the first frame from `buffer`, if it is complete. One above `limit` is refused from its head alone.
    pub fn split(buffer: &mut BytesMut, limit: usize) -> Result<Option<Self>, Malformed> {
        let Some(head) = buffer.first_chunk::<HEAD_SIZE>() else { return Ok(None) };
        let mut head = Reader(head);
        let kind = match head.u8()? {
            1 => Kind::Method,
            2 => Kind::Header,
            3 => Kind::Body,
            8 => Kind::Heartbeat,
            _ => return Err(Malformed("a frame has an unknown type")),
        };
        let (channel, payload_size) = (head.u16()?, head.u32()? as usize);
        // Like the broker, bear with a peer that leaves the overhead out of its sums.
        if payload_size > limit {
            return Err(Malformed("a frame is larger than frame_max"));
        }
        match buffer.get(payload_size + HEAD_SIZE) {
            None => Ok(None),
            Some(&FRAME_END) => {
                Ok(Some(Self { kind, channel, raw: buffer.split_to(payload_size + OVERHEAD).freeze() }))
            }
            Some(_) => Err(Malformed("a frame lacks its end marker")),
        }
    }

    pub fn raw(&self) -> &[u8] {
        &self.raw
    }

    pub fn payload(&self) -> &[u8] {
        &self.raw[HEAD_SIZE..self.raw.len() - 1]
    }

    /// The class and method numbers, if this is a method frame.
    pub fn method_id(&self) -> Option<MethodId> {
        let mut reader = Reader(self.payload());
        (self.kind == Kind::Method).then_some((reader.u16().ok()?, reader.u16().ok()?))
    }

    /// What follows the class and method numbers.
    pub fn arguments(&self) -> Reader<'_> {
        Reader(self.payload().get(4..).unwrap_or_default())
    }

    pub fn method(&self) -> Result<Method<'_>, Malformed> {
        Method::parse(self.payload())
    }

    /// Decodes any method, provided that its short strings are text.
    pub fn decode(&self) -> Result<AMQPClass, Malformed> {
        parse_class(self.payload()).map(|(_, method)| method).map_err(|_| Malformed("a method cannot be decoded"))
    }

    /// The size of the body and the bytes of the properties, if this is a content header.
    pub fn content_header(&self) -> Result<(u64, &[u8]), Malformed> {
        let mut reader = Reader(self.payload());
        if self.kind != Kind::Header || reader.u16()? != method::BASIC {
            return Err(Malformed("a content header is missing"));
        }
        reader.u16()?;
        Ok((reader.u64()?, reader.0))
    }
}

/// The methods among the complete frames at the start of `buffer`.
pub fn peek_methods(buffer: &[u8]) -> impl Iterator<Item = Method<'_>> {
    let mut reader = Reader(buffer);
    let mut next = move || Ok::<_, Malformed>((reader.u8()?, reader.u16()?, reader.long()?, reader.u8()?));
    let frames = std::iter::from_fn(move || next().ok());
    frames.filter(|(kind, ..)| *kind == Kind::Method as u8).filter_map(|(_, _, payload, _)| Method::parse(payload).ok())
}

/// Frames waiting to be written.
#[derive(Debug)]
pub struct Outbox {
    pub bytes: BytesMut,
    pub frame_max: usize,
}

impl Default for Outbox {
    fn default() -> Self {
        Self { bytes: BytesMut::new(), frame_max: DEFAULT_FRAME_MAX }
    }
}

impl Outbox {
    pub fn forward(&mut self, frame: &Frame) {
        self.bytes.put_slice(frame.raw());
    }

    fn frame(&mut self, kind: Kind, channel: u16, payload: impl FnOnce(&mut BytesMut)) {
        let [high, low] = channel.to_be_bytes();
        self.bytes.put_slice(&[kind as u8, high, low, 0, 0, 0, 0]);
        let start = self.bytes.len();
        payload(&mut self.bytes);
        let size = (self.bytes.len() - start) as u32;
        self.bytes[start - 4..start].copy_from_slice(&size.to_be_bytes());
        self.bytes.put_u8(FRAME_END);
    }

    /// Writes a method whose `arguments` are put as bytes.
    pub fn raw_method(&mut self, channel: u16, (class, method): MethodId, arguments: impl FnOnce(&mut BytesMut)) {
        self.frame(Kind::Method, channel, |out| {
            out.put_u16(class);
            out.put_u16(method);
            arguments(out);
        });
    }

    /// Writes a method that has no arguments.
    pub fn bare_method(&mut self, channel: u16, id: MethodId) {
        self.raw_method(channel, id, |_| {});
    }

    pub fn method(&mut self, channel: u16, method: AMQPClass) -> Result<(), Malformed> {
        let frame = AMQPFrame::Method(channel, method);
        let written = gen_frame(&frame)(WriteContext::from(Vec::new()));
        self.bytes.put_slice(&written.map_err(|_| Malformed("a name cannot be encoded"))?.write);
        Ok(())
    }

    pub fn heartbeat(&mut self) {
        self.frame(Kind::Heartbeat, 0, |_| {});
    }

    pub fn open_channel(&mut self, channel: u16) {
        self.raw_method(channel, method::CHANNEL_OPEN, |out| out.put_short(""));
    }

    /// Opens a channel in confirm mode. Publishes may follow at once.
    pub fn open_confirm_channel(&mut self, channel: u16) {
        self.open_channel(channel);
        self.raw_method(channel, method::CONFIRM_SELECT, |out| out.put_u8(1));
    }

    /// Closes a channel, or the connection if `channel` is 0, on account of the method `cause`.
    pub fn close(&mut self, channel: u16, closed: &Closed, cause: MethodId) {
        let id = if channel == 0 { method::CONNECTION_CLOSE } else { method::CHANNEL_CLOSE };
        self.raw_method(channel, id, |out| {
            out.put_u16(closed.code);
            out.put_short(clip(&closed.text));
            out.put_u16(cause.0);
            out.put_u16(cause.1);
        });
    }

    /// Closes a channel, or the connection if `channel` is 0, with no complaint.
    pub fn close_normally(&mut self, channel: u16) {
        self.close(channel, &Closed { code: 200, text: String::new() }, (0, 0));
    }

    pub fn confirm(&mut self, channel: u16, confirm: method::Confirm) {
        self.raw_method(channel, if confirm.ack { method::ACK } else { method::NACK }, |out| {
            out.put_u64(confirm.tag);
            out.put_u8(confirm.multiple.into());
        });
    }

    /// Whether a content header with these properties fits one frame, as it must.
    pub fn fits(&self, properties: &[u8]) -> bool {
        OVERHEAD + CONTENT_HEAD_SIZE + properties.len() <= self.frame_max
    }

    pub fn publish(&mut self, channel: u16, publish: method::Publish<'_>, properties: &[u8], body: &[u8]) {
        self.bytes.reserve(body.len() + body.len() / 256 + properties.len() + 600);
        self.raw_method(channel, method::PUBLISH, |out| {
            out.put_u16(0);
            out.put_short(publish.exchange);
            out.put_short(publish.routing_key);
            out.put_u8(u8::from(publish.mandatory) | u8::from(publish.immediate) << 1);
        });
        self.frame(Kind::Header, channel, |out| {
            out.put_u16(method::BASIC);
            out.put_u16(0);
            out.put_u64(body.len() as u64);
            out.put_slice(properties);
        });
        for piece in body.chunks(self.frame_max - OVERHEAD) {
            self.frame(Kind::Body, channel, |out| out.put_slice(piece));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::content::Assembler;

    #[test]
    fn a_publish_of_any_size_survives_arriving_byte_by_byte() {
        for size in [0, 1, MIN_FRAME_MAX - OVERHEAD, MIN_FRAME_MAX, 3 * MIN_FRAME_MAX] {
            let (publish, body) = (method::Publish::to(b"x", b"\xff\0"), vec![7; size]);
            let mut outbox = Outbox { frame_max: MIN_FRAME_MAX, ..Outbox::default() };
            outbox.publish(3, publish, &[0, 0], &body);

            let (mut buffer, mut assembler, mut whole) = (BytesMut::new(), Assembler::default(), Vec::new());
            for byte in outbox.bytes {
                buffer.put_u8(byte);
                if let Some(frame) = Frame::split(&mut buffer, MIN_FRAME_MAX - OVERHEAD).unwrap() {
                    whole.extend(assembler.push(frame).unwrap());
                }
            }
            let [content] = &whole[..] else { panic!("{} messages", whole.len()) };
            assert_eq!(content.method.method(), Ok(Method::Publish(publish)));
            assert_eq!((content.properties(), content.body()), (&[0, 0][..], &body[..]));
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_before_its_payload_comes() {
        let mut head = BytesMut::from(&[3, 0, 1, 0xff, 0xff, 0xff, 0xff][..]);
        assert!(Frame::split(&mut head, DEFAULT_FRAME_MAX).is_err());
    }
}
