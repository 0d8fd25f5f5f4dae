//! Frames from the client. Most reach the broker as they are.

use super::channel::{Channel, Phase, Publishing};
use super::connection::{Connection, End};
use crate::amqp::Closed;
use crate::amqp::frame::{Frame, Kind};
use crate::amqp::method;

impl Connection {
    pub async fn take_client_frames(&mut self) -> Result<(), End> {
        while let Some(frame) = self.client.take_frame(self.terms.frame_max)? {
            match frame.channel {
                0 => self.handle_connection_frame(&frame).await?,
                number if number == self.terms.spare_channel => {
                    return Err(End::Closed(Closed::new(
                        Closed::NOT_ALLOWED,
                        format!("channel {number} is above channel_max"),
                    )));
                }
                _ => self.handle_channel_frame(frame).await?,
            }
        }
        Ok(())
    }

    async fn handle_connection_frame(&mut self, frame: &Frame) -> Result<(), End> {
        if frame.method_id() == Some(method::CONNECTION_CLOSE) {
            // For a client that uses no confirms, the answer to its close is the only receipt.
            self.drain_writes().await?;
            self.is_closing = true;
        }
        self.broker.outbox.forward(frame);
        Ok(())
    }

    async fn handle_channel_frame(&mut self, frame: Frame) -> Result<(), End> {
        let number = frame.channel;
        if frame.kind == Kind::Body
            && self.channels.get_mut(&number).is_some_and(|channel| channel.publishing.forward_body(&frame))
        {
            self.broker.outbox.forward(&frame);
            return Ok(());
        }
        let Some(channel) = self.open_channel(number) else {
            self.handle_frame_of_closed_channel(&frame);
            return Ok(());
        };
        match (&mut channel.publishing, frame.kind) {
            (Publishing::Idle, Kind::Method) if frame.method_id() == Some(method::PUBLISH) => {
                channel.publishing = Publishing::Undecided(frame);
            }
            (Publishing::Idle, Kind::Method) if frame.method_id() == Some(method::ACK) => {
                self.broker.outbox.forward(&frame)
            }
            (Publishing::Idle, Kind::Method) => Box::pin(self.handle_method(frame)).await?,
            (Publishing::Undecided(_), Kind::Header) => {
                if let Publishing::Undecided(method) = std::mem::take(&mut channel.publishing) {
                    self.begin_publish(method, frame).await?;
                }
            }
            (Publishing::Holding { .. }, Kind::Body) => self.continue_holding(frame)?,
            _ => {
                let cause = format!("a frame of type {} is out of place on channel {number}", frame.kind as u8);
                return Err(End::Closed(Closed::new(Closed::UNEXPECTED_FRAME, cause)));
            }
        }
        Ok(())
    }

    fn handle_frame_of_closed_channel(&mut self, frame: &Frame) {
        let (number, id) = (frame.channel, frame.method_id());
        let is_refused = self.channels.get(&number).is_some_and(|channel| channel.phase == Phase::Refused);
        match id {
            Some(method::CHANNEL_OPEN) if !self.is_closing => {
                self.channels_opened += 1;
                self.channels.insert(number, Channel::new(self.channels_opened));
            }
            Some(method::CHANNEL_CLOSE_OK) => {
                self.channels.remove(&number);
                if is_refused {
                    return;
                }
            }
            Some(method::CHANNEL_CLOSE) if is_refused => {
                return self.client.outbox.bare_method(number, method::CHANNEL_CLOSE_OK);
            }
            _ if is_refused => return,
            None | Some(method::PUBLISH) if self.channels.contains_key(&number) => return,
            // The broker discards these, or objects to them.
            _ => {}
        }
        self.broker.outbox.forward(frame);
    }

    async fn handle_method(&mut self, frame: Frame) -> Result<(), End> {
        let number = frame.channel;
        match frame.method_id() {
            Some(method::EXCHANGE_DECLARE) => return self.declare_exchange(&frame).await,
            Some(id @ (method::EXCHANGE_BIND | method::EXCHANGE_UNBIND)) => {
                return self.change_binding(&frame, id).await;
            }
            // With no-wait there is no delete-ok to outdate them.
            Some(method::EXCHANGE_DELETE) => self.verdicts = Default::default(),
            Some(method::CHANNEL_CLOSE) => {
                self.drain_writes().await?;
                self.close_channel(number, Phase::Closing);
            }
            Some(method::TX_COMMIT) => self.commit(number).await?,
            Some(method::TX_ROLLBACK) => {
                let transaction =
                    self.open_channel(number).and_then(|channel| channel.transaction.as_mut().map(std::mem::take));
                self.allowance.release(transaction.map_or(0, |transaction| transaction.bytes));
            }
            // The broker closes a channel that asks for both modes.
            Some(method::TX_SELECT) => {
                _ = self.open_channel(number).map(|channel| channel.transaction.get_or_insert_default())
            }
            Some(method::CONFIRM_SELECT) => {
                _ = self.open_channel(number).map(|channel| channel.confirms.get_or_insert_default())
            }
            _ => {}
        }
        self.broker.outbox.forward(&frame);
        Ok(())
    }

    /// Stores first: a crash in between then repeats the transaction's work, where the other order would lose it.
    async fn commit(&mut self, number: u16) -> Result<(), End> {
        if self
            .open_channel(number)
            .and_then(|channel| channel.transaction.as_ref())
            .is_none_or(|open| open.held.is_empty())
        {
            return Ok(());
        }
        // Changes nothing, but shows whether anything else in the transaction has closed the channel.
        self.broker.outbox.bare_method(number, method::TX_SELECT);
        let _ = self.reply(number, method::TX_SELECT_OK).await?;
        if let Some(transaction) =
            self.open_channel(number).and_then(|channel| channel.transaction.as_mut().map(std::mem::take))
        {
            self.writes.push(transaction.held, transaction.bytes);
        }
        self.drain_writes().await
    }
}
