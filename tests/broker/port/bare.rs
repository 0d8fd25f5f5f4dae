//! A client that sends whatever frames it is told to.

use bytes::BufMut;
use holdover::amqp::Closed;
use holdover::amqp::frame::{Frame, Kind, PROTOCOL_HEADER};
use holdover::amqp::method::{self, Method, MethodId, Publish};
use holdover::amqp::wire::{Socket, Wire};
use holdover::codec::PutStrings;
use holdover::message::properties::{Properties, Property};
use holdover::message::table::{self, Entry, Value};
use tokio::net::TcpStream;

use crate::harness::*;

pub const FRAME_MAX: usize = 8192;

pub struct Bare(pub Wire);

pub fn properties<'a>(headers: impl IntoIterator<Item = Entry<'a>>) -> Vec<u8> {
    Properties::default().with(Property::Headers, &table::encode(headers)[..]).encode()
}

pub fn delay(millis: &str) -> Entry<'_> {
    Entry::new("x-delay", Value::text(millis))
}

impl Bare {
    pub async fn dial(scene: &Scene) -> Self {
        Self(Wire::new(Box::new(TcpStream::connect(scene.holdover.address("amqp").await).await.unwrap())))
    }

    pub async fn over(socket: impl Socket + 'static, scene: &Scene) -> Self {
        Self(Wire::new(Box::new(socket))).log_in(scene, 0).await
    }

    /// Logged in as guest, with the smallest `frame_max`, and channels 1 and 2 open in confirm mode.
    pub async fn connect(scene: &Scene, heartbeat: u16) -> Self {
        Self::dial(scene).await.log_in(scene, heartbeat).await
    }

    async fn log_in(mut self, scene: &Scene, heartbeat: u16) -> Self {
        self.0.outbox.bytes.put_slice(PROTOCOL_HEADER);
        self.expect(method::CONNECTION_START).await;
        let capabilities = table::encode([Entry::new("connection.blocked", Value { tag: b't', data: &[1] })]);
        self.0.outbox.raw_method(0, method::CONNECTION_START_OK, |out| {
            out.put_long(table::encode([Entry::new("capabilities", Value { tag: b'F', data: &capabilities })]));
            out.put_short("PLAIN");
            out.put_long("\0guest\0guest");
            out.put_short("en_US");
        });
        self.expect(method::CONNECTION_TUNE).await;
        self.0.outbox.frame_max = FRAME_MAX;
        self.0.outbox.raw_method(0, method::CONNECTION_TUNE_OK, |out| {
            out.put_u16(2);
            out.put_u32(FRAME_MAX as u32);
            out.put_u16(heartbeat);
        });
        self.0.outbox.raw_method(0, method::CONNECTION_OPEN, |out| {
            out.put_short(&scene.vhost.name);
            out.put_u16(0);
        });
        self.expect(method::CONNECTION_OPEN_OK).await;
        for channel in [1, 2] {
            self.0.outbox.open_confirm_channel(channel);
            self.expect(method::CHANNEL_OPEN_OK).await;
        }
        self
    }

    pub fn publish(&mut self, channel: u16, exchange: &str, properties: &[u8], body: &[u8]) {
        self.0.outbox.publish(channel, Publish::to(exchange.as_bytes(), b"key"), properties, body);
    }

    pub async fn frame(&mut self) -> std::io::Result<Frame> {
        within("a frame", self.0.next_frame(FRAME_MAX)).await
    }

    /// The next frame but for heartbeats, which must be this method.
    pub async fn expect(&mut self, id: MethodId) -> Frame {
        loop {
            let frame = self.frame().await.unwrap();
            if frame.kind != Kind::Heartbeat {
                assert_eq!(frame.method_id(), Some(id), "{:?}", frame.method());
                return frame;
            }
        }
    }

    pub async fn expect_close(&mut self, id: MethodId, code: u16, words: &str) {
        match self.expect(id).await.method() {
            Ok(Method::Close(Closed { code: seen, text })) => assert!(seen == code && text.contains(words), "{text}"),
            other => panic!("{other:?}"),
        }
    }
}
