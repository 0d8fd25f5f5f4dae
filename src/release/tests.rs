use std::convert::identity;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dispatcher::Dispatcher;
use super::{Item, Window};
use crate::amqp::Closed;
use crate::amqp::frame::{Frame, Kind, Outbox};
use crate::amqp::method::Confirm;
use crate::clock::Now;
use crate::message::properties::{Properties, Property};
use crate::message::{Fields, Id, Message, ParkReason, delay};
use crate::store::{Fate, Siding};

struct Bench {
    dispatcher: Dispatcher,
    now: Instant,
}

fn message(id: u128, exchange: &str, routing_key: &str) -> Message {
    Message::new(Fields { id: Id(id), exchange, routing_key: routing_key.as_bytes(), ..Fields::EMPTY })
}

impl Bench {
    fn with(messages: impl IntoIterator<Item = Message>) -> Self {
        let mut bench = Self { dispatcher: Dispatcher::new("/", Arc::default()), now: Instant::now() };
        bench.dispatcher.handle_connect(8, Duration::ZERO, bench.now);
        messages.into_iter().for_each(|message| bench.claim(message));
        bench
    }

    fn claim(&mut self, message: Message) {
        self.dispatcher.dispatch(Item::new(message, None), self.now);
    }

    /// The id of each message that goes out now, with its channel, in the order of ids.
    fn sent(&mut self) -> Vec<(u128, u16)> {
        let mut outbox = Outbox::default();
        self.dispatcher.publisher.send(&mut outbox, (Now(0), self.now));
        let frames = std::iter::from_fn(|| Frame::split(&mut outbox.bytes, usize::MAX).unwrap());
        let headers = frames.filter(|frame| frame.kind == Kind::Header);
        let mut sent: Vec<_> =
            headers.map(|frame| (delay::id_of(frame.content_header().unwrap().1).unwrap().0, frame.channel)).collect();
        sent.sort_unstable();
        sent
    }

    fn confirm(&mut self, channel: u16, tag: u64, ack: bool) {
        self.dispatcher.publisher.handle_confirm(channel, Confirm { tag, multiple: true, ack });
    }

    fn fates(&mut self) -> Vec<(u128, Fate)> {
        self.dispatcher.resolve((Now(0), self.now));
        self.dispatcher.fates.drain(..).map(|(message, fate)| (message.id().0, fate)).collect()
    }
}

fn is_parked(fate: &Fate, wanted: ParkReason) -> bool {
    matches!(fate, Fate::Parked { reason, .. } if *reason == wanted)
}

#[test]
fn a_return_is_matched_by_id_under_a_multiple_ack() {
    let mut bench = Bench::with((1..=3).map(|id| message(id, "x", "k")));
    assert_eq!(bench.sent(), [(1, 1), (2, 1), (3, 1)]);
    bench.dispatcher.publisher.handle_return(1, Id(2));
    bench.confirm(1, 3, true);
    let fates = bench.fates();
    assert_eq!((&fates[0], &fates[2]), (&(1, Fate::Released), &(3, Fate::Released)));
    assert!(is_parked(&fates[1].1, ParkReason::Unroutable));
}

#[test]
fn a_message_that_may_be_refused_goes_alone_so_that_no_neighbour_is_repeated() {
    let properties = Properties::default().with(Property::UserId, &b"someone"[..]).encode();
    let foreign = Message::new(Fields { id: Id(2), exchange: "x", properties: &properties, ..Fields::EMPTY });
    let mut bench = Bench::with([message(1, "x", "k"), foreign, message(3, "x", "k")]);
    assert_eq!(bench.sent(), [(1, 1)]);
    bench.confirm(1, 1, true);
    assert_eq!(bench.sent(), [(2, 1)]);
    bench.dispatcher.publisher.handle_channel_close(1, &Closed::new(Closed::PRECONDITION_FAILED, "user_id"));
    assert_eq!(bench.sent(), [(3, 1)]);
    let fates = bench.fates();
    assert!(fates.len() == 2 && is_parked(&fates[1].1, ParkReason::Refused), "{fates:?}");
}

#[test]
fn after_a_nack_only_the_oldest_is_retried_with_a_backoff_that_ends_at_a_minute() {
    let mut bench = Bench::with([message(1, "x", "full")]);
    let waiting = Fate::Waiting(Siding::for_destination(&message(1, "x", "full").fields()));
    let mut pauses = Vec::new();
    for tag in 1..=11 {
        assert_eq!(bench.sent(), [(1, 1)]);
        bench.confirm(1, tag, false);
        assert_eq!(bench.fates(), [(1, waiting.clone())]);
        let retry_at = bench.dispatcher.stalls.next_retry().unwrap();
        pauses.push((retry_at - bench.now).as_secs());
        bench.now = retry_at;
        let [(round, 1)] = &bench.dispatcher.stalls.due_rounds(bench.now, 9)[..] else { panic!("not one message") };
        bench.dispatcher.stalls.begin_round(round, Some(0), true, bench.now);
        bench.dispatcher.dispatch(Item::new(message(1, "x", "full"), Some(round.clone())), bench.now);
    }
    assert_eq!(pauses, [0, 0, 1, 2, 4, 8, 16, 32, 60, 60, 60]);

    bench.claim(message(2, "x", "full"));
    bench.claim(message(3, "x", "healthy"));
    assert_eq!(bench.fates(), [(2, waiting)]);
    assert_eq!(bench.sent().iter().map(|(id, _)| *id).collect::<Vec<_>>(), [1, 3]);
}

#[test]
fn a_keyed_message_holds_back_only_its_own_destination() {
    let keyed = |id| Message::new(Fields { key: Some(b"k"), ..message(id, "x", "a").fields() });
    let mut bench = Bench::with([keyed(1), keyed(2), message(3, "x", "a"), message(4, "x", "b")]);
    assert_eq!(bench.sent(), [(4, 1)]);
    assert_eq!(bench.dispatcher.gate.begin_check(), Some(vec![keyed(1), keyed(2)]));
    bench.dispatcher.handle_check(vec![Some(false), Some(true)], bench.now);
    assert_eq!(bench.sent(), [(2, 1), (3, 1)]);
}

#[test]
fn what_was_in_flight_on_a_lost_connection_is_sent_again() {
    let mut bench = Bench::with([message(1, "x", "k")]);
    bench.sent();
    bench.claim(message(2, "x", "k"));
    bench.dispatcher.handle_disconnect((Now(0), bench.now));
    assert_eq!(bench.fates(), [(2, Fate::Unsent)]);
    bench.dispatcher.handle_connect(8, Duration::ZERO, bench.now);
    assert_eq!(bench.sent(), [(1, 1)]);
}

#[test]
fn a_new_message_does_not_overtake_those_that_wait_for_its_exchange() {
    let mut bench = Bench::with([message(1, "x", "k")]);
    bench.sent();
    bench.dispatcher.stalls.add(&Siding::for_exchange("x"), 0, bench.now);
    bench.confirm(1, 1, false);
    bench.fates();
    bench.claim(message(9, "x", "k"));
    assert_eq!(bench.fates(), [(9, Fate::Waiting(Siding::for_exchange("x")))]);
}

#[test]
fn all_that_goes_unconfirmed_makes_room_at_once_whatever_its_routing_keys() {
    let mut bench = Bench::with((1..=50).map(|id| message(id, "x", &id.to_string())));
    bench.sent();
    assert!(!bench.dispatcher.publisher.time_out(bench.now, bench.now + Duration::from_secs(4)));
    assert!(bench.dispatcher.publisher.time_out(bench.now, bench.now + Duration::from_secs(6)));
    assert_eq!(bench.fates().iter().filter(|(_, fate)| matches!(fate, Fate::Waiting(_))).count(), 50);
}

#[test]
fn a_huge_retry_that_hangs_takes_no_room_from_messages_that_are_on_time() {
    let mut bench = Bench::with([]);
    let room = bench.dispatcher.room(Window::OnTime, identity);
    let huge = Message::new(Fields { body: &vec![0; 2 * room.bytes], ..message(1, "x", "hangs").fields() });
    let round = Arc::new(Siding::for_destination(&huge.fields()));
    bench.dispatcher.dispatch(Item::new(huge, Some(round)), bench.now);
    assert_eq!(bench.sent(), [(1, 1)]);
    assert_eq!(bench.dispatcher.room(Window::OnTime, identity), room);
    assert!(bench.dispatcher.room(Window::Retries, identity).is_spent());
}
