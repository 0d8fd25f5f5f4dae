//! Frames from the broker. All reach the client, except confirms, which are renumbered, and replies to Holdover.

use std::sync::atomic::Ordering;

use super::channel::Phase;
use super::connection::{Connection, End};
use crate::amqp::frame::Frame;
use crate::amqp::method::{self, Method};

impl Connection {
    pub fn handle_broker_frame(&mut self, frame: &Frame) -> Result<(), End> {
        let (number, id) = (frame.channel, frame.method_id());
        if number == 0 {
            self.pass_connection_frame(frame);
            return Ok(());
        }
        if let Some(request) =
            self.request.as_mut().filter(|request| request.channel == number && request.outcome.is_none())
        {
            if id == Some(request.reply) {
                request.outcome = Some(Ok(()));
                return Ok(());
            }
            // When two closes cross, each still gets its answer.
            if id == Some(method::CHANNEL_CLOSE)
                && request.reply != method::CHANNEL_CLOSE_OK
                && let Method::Close(closed) = frame.method()?
            {
                request.outcome = Some(Err(closed));
            }
        }
        let channel = self.channels.get_mut(&number);
        let is_ours = number == self.terms.spare_channel
            || channel.as_ref().is_some_and(|channel| channel.phase == Phase::Refused);
        match (id, channel) {
            (Some(method::CHANNEL_CLOSE), _) if is_ours => {
                self.broker.outbox.bare_method(number, method::CHANNEL_CLOSE_OK)
            }
            _ if number == self.terms.spare_channel => {}
            (_, None) => self.client.outbox.forward(frame),
            (Some(method::ACK | method::NACK), Some(channel)) => {
                if let (Method::Confirm(confirm), Some(confirms)) = (frame.method()?, &mut channel.confirms) {
                    confirms
                        .handle_broker(confirm)
                        .into_iter()
                        .for_each(|confirm| self.client.outbox.confirm(number, confirm));
                }
            }
            (_, Some(channel)) => {
                channel.pass_down(frame, &mut self.client.outbox)?;
                match id {
                    Some(method::CHANNEL_CLOSE) => self.close_channel(number, Phase::Closing),
                    Some(method::CHANNEL_CLOSE_OK) if channel.phase != Phase::Open => {
                        drop(self.channels.remove(&number))
                    }
                    Some(method::EXCHANGE_DELETE_OK) => _ = self.port.topology_changes.fetch_add(1, Ordering::Relaxed),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn pass_connection_frame(&mut self, frame: &Frame) {
        match frame.method_id() {
            Some(id @ (method::CONNECTION_BLOCKED | method::CONNECTION_UNBLOCKED)) => {
                self.blocking.by_broker = id == method::CONNECTION_BLOCKED;
                if self.blocking.by_store {
                    return;
                }
            }
            Some(method::CONNECTION_CLOSE) => {
                self.is_closing = true;
                // The broker now answers nothing, and waits for the client, whose frames must be read again.
                if let (Some(request), Ok(Method::Close(closed))) = (&mut self.request, frame.method()) {
                    request.outcome.get_or_insert(Err(closed));
                }
            }
            _ => {}
        }
        self.client.outbox.forward(frame);
    }
}
