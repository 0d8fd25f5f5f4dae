//! Any properties are refused, or held so that their release asks for no further delay.
#![no_main]

use holdover::clock::Now;
use holdover::message::admit::Arrival;
use holdover::message::delay::{self, MAX_DELAY, Request};
use holdover::message::properties::{Properties, Property};
use holdover::message::{Ids, Message, death};

const NOW: Now = Now(1_800_000_000_000_000);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input);
    // Most inputs would not get as far as the headers.
    check(&Properties::default().with(Property::Headers, input).encode());
});

fn check(bytes: &[u8]) {
    let Ok(properties) = Properties::parse(bytes) else { return };
    assert_eq!(properties.encode(), bytes);
    let _ = properties.headers().map(|headers| headers.check_nested());
    death::revive(properties, "q");

    let arrival = Arrival {
        vhost: "/",
        exchange: "x",
        routing_key: b"",
        adopted_queue: None,
        via_queue: true,
        body: b"",
        now: NOW,
    };
    let Ok(held) = arrival.hold_delivery(bytes, None, false, |_| 0, &Ids::new(0)) else { return };
    let message = Message::decode(held.message.record().clone()).unwrap();
    assert!((NOW.ceil()..=NOW.ceil() + MAX_DELAY).contains(&message.due()));

    let released = delay::with_id(message.fields().properties, message.id()).unwrap();
    assert_eq!(delay::id_of(&released), Some(message.id()));
    let again = Request::read(&Properties::parse(&released).unwrap(), None, NOW.floor()).unwrap();
    assert_eq!(again.due(NOW.ceil()), NOW.ceil());
}
