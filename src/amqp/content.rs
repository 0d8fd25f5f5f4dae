//! Joins a method, its content header and its body frames into one message.

use super::frame::{Frame, Kind};
use crate::codec::Malformed;

/// The largest `max_message_size` that RabbitMQ can be given.
const MAX_BODY: u64 = 512 << 20;

#[derive(Debug)]
enum Body {
    /// The usual case, which needs no copy.
    Frame(Frame),
    Joined(Vec<u8>),
}

/// A whole publish, delivery or return.
#[derive(Debug)]
pub struct Content {
    pub method: Frame,
    header: Frame,
    body: Body,
}

impl Content {
    pub fn properties(&self) -> &[u8] {
        self.header.content_header().map_or(&[], |(_, properties)| properties)
    }

    pub fn body(&self) -> &[u8] {
        match &self.body {
            Body::Frame(frame) => frame.payload(),
            Body::Joined(bytes) => bytes,
        }
    }
}

/// The message that is under way on one channel.
#[derive(Debug, Default)]
pub enum Assembler {
    #[default]
    Idle,
    Header(Frame),
    Body {
        method: Frame,
        header: Frame,
        body: Vec<u8>,
        size: usize,
    },
}

impl Assembler {
    /// Takes a method that has content, or the frames after it, and returns the message with its last frame.
    pub fn push(&mut self, frame: Frame) -> Result<Option<Content>, Malformed> {
        let (method, header, mut body, size) = match (std::mem::take(self), frame.kind) {
            (Self::Idle, Kind::Method) => {
                *self = Self::Header(frame);
                return Ok(None);
            }
            (Self::Header(method), Kind::Header) => match frame.content_header()?.0 {
                0 => return Ok(Some(Content { method, header: frame, body: Body::Joined(Vec::new()) })),
                size @ ..=MAX_BODY => {
                    *self = Self::Body { method, header: frame, body: Vec::new(), size: size as usize };
                    return Ok(None);
                }
                _ => return Err(Malformed("a message is larger than 512 MiB")),
            },
            (Self::Body { method, header, body, size }, Kind::Body) => (method, header, body, size),
            _ => return Err(Malformed("a message's frames are out of order")),
        };
        if body.is_empty() && frame.payload().len() == size {
            return Ok(Some(Content { method, header, body: Body::Frame(frame) }));
        }
        if body.len() + frame.payload().len() > size {
            return Err(Malformed("a body is longer than its header says"));
        }
        body.reserve_exact(size - body.len());
        body.extend_from_slice(frame.payload());
        if body.len() == size {
            return Ok(Some(Content { method, header, body: Body::Joined(body) }));
        }
        *self = Self::Body { method, header, body, size };
        Ok(None)
    }
}
