//! Delayed exchanges as a client sees them: finding out whether one is, declaring one, and binding into one.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use amq_protocol::protocol::{AMQPClass, exchange};
use bytes::BufMut;

use super::channel::Phase;
use super::connection::{Connection, End};
use super::verdicts::Declaration;
use crate::amqp::frame::Frame;
use crate::amqp::method::{self, MethodId};
use crate::amqp::probe::Questions;
use crate::amqp::{BrokerError, Closed, Control};
use crate::codec::PutStrings;
use crate::intake::Entrance;
use crate::message::table::{Entry, Table, Value};
use crate::topology::declare::{self, Front};
use crate::topology::inlet::Inlet;
use crate::topology::names::{self, PLUGIN_TYPE};

const PASSIVE: u8 = 1;
const DURABLE: u8 = 2;
const AUTO_DELETE: u8 = 4;
const DECLARE_NO_WAIT: u8 = 16;

fn front_of(exchange: &[u8]) -> Option<String> {
    names::front(str::from_utf8(exchange).ok()?).ok()
}

impl Connection {
    /// Asks the broker whether an exchange is delayed.
    pub async fn look_up(&mut self, exchange: &[u8]) -> Result<Result<bool, Closed>, End> {
        let Some(front) = front_of(exchange) else {
            return Ok(Ok(false));
        };
        let asked_at = self.now.1;
        let question = Questions { exchanges: vec![front.clone()], probes: Vec::new() };
        let answer = if Control::is_quotable(&front) { Some(self.ask(&question).await?) } else { None };
        let delayed = match answer {
            Some(Ok(())) => Ok(true),
            Some(Err(closed)) if closed.code == Closed::NOT_FOUND => Ok(false),
            // Newer brokers let a user see only the exchanges that it has some permission on.
            _ => self.front_exists(front).await?,
        };
        self.port.hints.set(&self.terms.vhost, exchange, delayed == Ok(true));
        if delayed == Ok(false) {
            self.verdicts.set_plain(exchange, asked_at);
        }
        Ok(delayed)
    }

    async fn front_exists(&mut self, front: String) -> Result<Result<bool, Closed>, End> {
        let context = self.port.context.clone();
        let look = |entrance: Arc<Entrance>, control: Arc<Control>| async move {
            entrance.topology.exists(&context.broker, &control, &front).await
        };
        self.as_holdover("see whether an exchange is delayed", look).await
    }

    async fn as_holdover<T, F>(
        &mut self,
        what: &str,
        work: impl FnOnce(Arc<Entrance>, Arc<Control>) -> F,
    ) -> Result<Result<T, Closed>, End>
    where
        F: Future<Output = Result<T, BrokerError>>,
    {
        let (port, vhost) = (self.port.clone(), self.terms.vhost.clone());
        let done = async {
            let entrance = port.own_user.entrance(&vhost).await?;
            let control = entrance.topology.control().await?;
            work(entrance, control).await.map_err(Arc::new)
        };
        Ok(self.pump_during(done).await?.map_err(|error| port.own_user.explain(what, &error)))
    }

    /// Replies to the client for the broker, unless it asked for no reply.
    async fn conclude(
        &mut self,
        number: u16,
        cause: MethodId,
        outcome: Result<Option<MethodId>, Closed>,
    ) -> Result<(), End> {
        match (outcome, self.channels.get_mut(&number)) {
            (Err(closed), _) => return self.refuse(number, closed, cause).await,
            (Ok(Some(reply)), Some(channel)) if channel.phase == Phase::Open => {
                channel.own_outbox(&mut self.client.outbox).bare_method(number, reply);
            }
            _ => {}
        }
        Ok(())
    }

    pub async fn declare_exchange(&mut self, frame: &Frame) -> Result<(), End> {
        let mut arguments = frame.arguments();
        let (_, name, kind, bits, table) =
            (arguments.u16()?, arguments.short()?, arguments.short()?, arguments.u8()?, arguments.long()?);
        if kind != PLUGIN_TYPE.as_bytes() || bits & PASSIVE != 0 {
            self.broker.outbox.forward(frame);
            return Ok(());
        }
        let declaration = Declaration { name, bits, arguments: table };
        let outcome = match self.still_stands(declaration).await? {
            true => Ok(()),
            false => self.declare_delayed(frame.channel, declaration).await?,
        };
        let reply = (bits & DECLARE_NO_WAIT == 0).then_some(method::EXCHANGE_DECLARE_OK);
        self.conclude(frame.channel, method::EXCHANGE_DECLARE, outcome.map(|()| reply)).await
    }

    /// Some clients declare before every publish. If the broker has lately agreed to the same declaration, one
    /// round trip settles it. The front alone would not: another sidecar may have put it back without the exchange.
    async fn still_stands(&mut self, declaration: Declaration<'_>) -> Result<bool, End> {
        self.verdicts.follow(self.port.topology_changes.load(Ordering::Relaxed));
        let Some(front) = front_of(declaration.name).filter(|_| self.verdicts.is_granted(declaration, self.now.1))
        else {
            return Ok(false);
        };
        let (context, name) = (self.port.context.clone(), String::from_utf8_lossy(declaration.name).into_owned());
        let look = |entrance: Arc<Entrance>, control: Arc<Control>| async move {
            let ask = async |control: &Control| control.exchanges_exist(&[&name, &front]).await;
            control.ask_about(&context.broker, &entrance.topology.vhost, &name, false, ask).await
        };
        Ok(self.as_holdover("see whether an exchange is delayed", look).await? == Ok(true))
    }

    /// Whether existing with its front says all about the exchange. A configured front is put back without it, and an
    /// auto-delete exchange may be about to go over something that the client has already sent.
    fn is_told_by_front(&self, name: &str, bits: u8) -> bool {
        let plan = self.port.own_user.entrances.plans.get(&self.terms.vhost);
        bits & AUTO_DELETE == 0 && plan.is_none_or(|plan| plan.delayed_exchange.iter().all(|open| open.name != name))
    }

    /// Declares the plain exchange as the client, which takes the client's permission, and its front as Holdover.
    async fn declare_delayed(&mut self, number: u16, declaration: Declaration<'_>) -> Result<Result<(), Closed>, End> {
        let Declaration { name, bits, arguments } = declaration;
        let (table, asked_at) = (Table::parse(arguments)?, self.now.1);
        let invalid = |cause: &str| Ok(Err(Closed::new(Closed::PRECONDITION_FAILED, cause)));
        // The broker drops line breaks from the name when it declares.
        let Ok(name) = str::from_utf8(name).map(|name| name.replace(['\r', '\n'], "")) else {
            return invalid("the name of a delayed exchange must be UTF-8");
        };
        let front = match names::front(&name) {
            Ok(front) => front,
            Err(why) => return invalid(&why.to_string()),
        };
        let (kind, bits) = match table.text("x-delayed-type") {
            Some(kind) if kind != PLUGIN_TYPE.as_bytes() => (kind, bits),
            _ if self.look_up(name.as_bytes()).await? == Ok(true) => (&b"direct"[..], bits | PASSIVE),
            Some(_) => return invalid("Invalid argument, 'x-delayed-message' can't be used for 'x-delayed-type'"),
            None => return invalid("Invalid argument, 'x-delayed-type' must be an existing exchange type"),
        };
        if self.open_channel(number).is_none() {
            return Ok(Ok(()));
        }
        self.broker.outbox.raw_method(number, method::EXCHANGE_DECLARE, |out| {
            out.put_u16(0);
            out.put_short(&name);
            out.put_short(kind);
            out.put_u8(bits & !DECLARE_NO_WAIT);
            out.put_long(table.as_bytes());
        });
        if let Err(closed) = self.reply(number, method::EXCHANGE_DECLARE_OK).await? {
            return Ok(Err(closed));
        }
        self.port.hints.set(&self.terms.vhost, name.as_bytes(), true);
        let (context, is_told_by_front) = (self.port.context.clone(), self.is_told_by_front(&name, bits));
        let ensure_front = |entrance: Arc<Entrance>, control: Arc<Control>| async move {
            let _changing = entrance.inlets.changing().await;
            if entrance.topology.exists(&context.broker, &control, &front).await? {
                return Ok(false);
            }
            // The bindings into an earlier exchange of this name are not this one's.
            Inlet::of(&name).unbind_all(&control).await?;
            declare::front(&control, &front, Front::Closed { durable: bits & DURABLE != 0 }).await?;
            declare::tie(&control, &front, &name).await.map(|()| true)
        };
        let is_new = self.as_holdover("make this exchange delayed", ensure_front).await?;
        self.port.topology_changes.fetch_add((is_new != Ok(false)).into(), Ordering::Relaxed);
        if is_new == Ok(false) && is_told_by_front {
            self.verdicts.grant(declaration, asked_at);
        }
        Ok(is_new.map(drop))
    }

    /// `exchange.bind` and `exchange.unbind`, which have the same arguments.
    pub async fn change_binding(&mut self, frame: &Frame, id: MethodId) -> Result<(), End> {
        let mut arguments = frame.arguments();
        let (_, destination, source) = (arguments.u16()?, arguments.short()?, arguments.short()?);
        let (routing_key, no_wait, table) = (arguments.short()?, arguments.u8()? & 1 != 0, arguments.long()?);
        let is_own = source.starts_with(names::PREFIX.as_bytes());
        let outcome = match if is_own { Ok(false) } else { self.look_up(destination).await? } {
            Ok(false) => {
                self.broker.outbox.forward(frame);
                return Ok(());
            }
            Ok(true) => {
                let unbind = |this: &mut Self, table: &[u8]| {
                    this.broker.outbox.raw_method(frame.channel, method::EXCHANGE_UNBIND, |out| {
                        out.put_u16(0);
                        [destination, source, routing_key].iter().for_each(|name| out.put_short(name));
                        out.put_u8(0);
                        out.put_long(table);
                    });
                };
                // Unbinding what was never bound changes nothing, and takes the same permissions as binding.
                let mut never_bound = Vec::new();
                Entry::new("x-holdover-probe", Value::text("")).write(&mut never_bound);
                unbind(self, &never_bound);
                let mut outcome = self.reply_while_open(frame.channel).await?;
                if outcome.is_ok() {
                    outcome = self.change_inlet_binding(frame).await?;
                }
                // A direct binding, from before the exchange was delayed, would deliver a second copy at once.
                if outcome.is_ok() {
                    unbind(self, table);
                    outcome = self.reply_while_open(frame.channel).await?;
                }
                outcome
            }
            Err(closed) => Err(closed),
        };
        let reply = if id == method::EXCHANGE_BIND { method::EXCHANGE_BIND_OK } else { method::EXCHANGE_UNBIND_OK };
        self.conclude(frame.channel, id, outcome.map(|()| (!no_wait).then_some(reply))).await
    }

    async fn reply_while_open(&mut self, number: u16) -> Result<Result<(), Closed>, End> {
        match self.open_channel(number) {
            Some(_) => self.reply(number, method::EXCHANGE_UNBIND_OK).await,
            None => Ok(Err(Closed::new(Closed::NOT_FOUND, "the channel is closed"))),
        }
    }

    async fn change_inlet_binding(&mut self, frame: &Frame) -> Result<Result<(), Closed>, End> {
        use exchange::AMQPMethod::{Bind, Unbind};
        let (is_bind, destination, source, routing_key, arguments) = match frame.decode() {
            Ok(AMQPClass::Exchange(Bind(bind))) => {
                (true, bind.destination, bind.source, bind.routing_key, bind.arguments)
            }
            Ok(AMQPClass::Exchange(Unbind(unbind))) => {
                (false, unbind.destination, unbind.source, unbind.routing_key, unbind.arguments)
            }
            _ => {
                return Ok(Err(Closed::new(
                    Closed::PRECONDITION_FAILED,
                    "a binding into a delayed exchange must be UTF-8",
                )));
            }
        };
        let change = |entrance: Arc<Entrance>, control: Arc<Control>| async move {
            let inlet = Inlet::of(destination.as_str()).name.into();
            let _changing = entrance.inlets.changing().await;
            if is_bind {
                entrance.inlets.open(&control, destination.as_str()).await?;
            }
            let change = |channel: lapin::Channel| async move {
                match is_bind {
                    true => channel.exchange_bind(inlet, source, routing_key, Default::default(), arguments).await,
                    false => channel.exchange_unbind(inlet, source, routing_key, Default::default(), arguments).await,
                }
            };
            Ok(match control.request(change).await {
                Err(BrokerError::Refused(closed)) if closed.code != Closed::ACCESS_REFUSED => Err(closed),
                changed => Ok(changed?),
            })
        };
        Ok(self.as_holdover("read from the source of this binding", change).await?.flatten())
    }
}
