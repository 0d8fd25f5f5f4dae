use proptest::prelude::*;

use super::*;

const NOW: Millis = 1_800_000_000_000;

/// The delay that `entries` ask for, and the headers that are stored.
fn outcome(entries: &[Entry<'_>]) -> Result<(Millis, Vec<u8>), Refusal> {
    let headers = table::encode(entries.iter().copied());
    let properties = Properties::default().with(Property::Headers, &headers[..]);
    let request = Request::read(&properties, None, NOW)?;
    Ok((request.due(NOW) - NOW, request.spend(properties.headers()?.entries())))
}

fn one<'a>(name: &'a [u8], tag: u8, data: &'a [u8]) -> [Entry<'a>; 1] {
    [Entry::new(name, Value { tag, data })]
}

#[test]
fn five_seconds_in_every_type_is_spent_as_minus_5000() {
    let narrow = table::encode(one(DELAY, b'I', &(-5000i32).to_be_bytes()));
    let wide = table::encode(one(DELAY, b'l', &(-5000i64).to_be_bytes()));
    let cases: [(u8, &[u8], &[u8]); 12] = [
        (b's', &5000i16.to_be_bytes(), &narrow),
        (b'u', &5000u16.to_be_bytes(), &narrow),
        (b'I', &5000i32.to_be_bytes(), &narrow),
        (b'i', &5000u32.to_be_bytes(), &narrow),
        (b'l', &5000i64.to_be_bytes(), &wide),
        (b'L', &5000i64.to_be_bytes(), &wide),
        (b'f', &5000f32.to_be_bytes(), &narrow),
        (b'd', &5000f64.to_be_bytes(), &narrow),
        (b'D', &[1, 0, 0, 0xc3, 0x50], &narrow),
        (b'S', b"5000", &narrow),
        (b'S', b" 4999.2 ", &narrow),
        (b'S', b"4s 1000ms", &narrow),
    ];
    for (tag, data, stored) in cases {
        assert_eq!(outcome(&one(DELAY, tag, data)), Ok((5000, stored.to_vec())), "tag {}", tag as char);
    }
}

#[test]
fn a_delay_beyond_32_bits_is_kept_whole() {
    let wide = table::encode(one(DELAY, b'l', &(-4_294_967_296i64).to_be_bytes()));
    assert_eq!(outcome(&one(DELAY, b'S', b"4294967296")), Ok((4_294_967_296, wide)));
}

#[test]
fn what_is_no_delay_is_left_untouched() {
    let cases: [(u8, &[u8]); 6] =
        [(b's', &(-32000i16).to_be_bytes()), (b'b', &[0xff]), (b'B', &[0]), (b'S', b"-5"), (b't', &[1]), (b'V', &[])];
    for (tag, data) in cases {
        let entries = one(DELAY, tag, data);
        assert_eq!(outcome(&entries), Ok((0, table::encode(entries))));
    }
}

#[test]
fn a_refusal_names_the_header_and_its_value() {
    let cases: [(&[u8], u8, &[u8], &str); 9] = [
        (DELAY, b'l', &i64::MAX.to_be_bytes(), "x-delay 9223372036854775807 is beyond"),
        (DELAY, b'l', &NOW.to_be_bytes(), "x-delay 1800000000000 is beyond"),
        (DELAY, b'd', &f64::NAN.to_be_bytes(), "x-delay NaN is not a delay"),
        (DELAY, b'S', b"abc", "x-delay \"abc\" is not a delay"),
        (DELIVERY_TIME, b'S', b"soon", "x-opt-delivery-time \"soon\" is not a time"),
        (DELIVERY_TIME, b'T', &NOW.to_be_bytes(), "x-opt-delivery-time 1800000000000 is more"),
        (KEY, b'S', b"", "x-delay-key \"\" is not a key"),
        (ACTION, b'S', b"undo", "x-delay-action \"undo\" is not an action"),
        (ACTION, b'S', b"cancel", "x-delay-action \"cancel\" needs a key"),
    ];
    for (name, tag, data, start) in cases {
        let text = outcome(&one(name, tag, data)).unwrap_err().to_string();
        assert!(text.starts_with(start), "{text}");
    }
}

#[test]
fn the_latest_of_several_times_wins_and_a_past_one_means_now() {
    let seconds = (NOW / 1000 + 9).to_be_bytes();
    let delay = Entry::new(DELIVERY_DELAY, Value::text("3s"));
    let at = |value| Entry::new(DELIVERY_TIME, value);
    assert_eq!(outcome(&[delay, at(Value { tag: b'T', data: &seconds })]), Ok((9000, vec![])));
    assert_eq!(outcome(&[delay, at(Value::text("2027-01-15T09:00:01+01:00"))]), Ok((3000, vec![])));
    assert_eq!(outcome(&[at(Value::text("2027-01-15T08:00:01.0001Z"))]), Ok((1001, vec![])));
    assert_eq!(outcome(&[at(Value::text("1999-01-01T00:00:00Z"))]), Ok((0, vec![])));
}

fn any_entry() -> impl Strategy<Value = (Vec<u8>, u8, Vec<u8>)> {
    let bytes = |sizes| prop::collection::vec(any::<u8>(), sizes);
    let fixed = prop::sample::select(vec![(b'V', 0), (b't', 1), (b'u', 2), (b'f', 4), (b'D', 5), (b'L', 8)]);
    let value = prop_oneof![
        fixed.prop_flat_map(move |(tag, width)| (Just(tag), bytes(width..=width))),
        (prop::sample::select(b"SxFA".to_vec()), bytes(0..=40)),
    ];
    (bytes(0..=4), value).prop_map(|(name, (tag, data))| (name, tag, data))
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn splicing_keeps_every_other_byte(
        others in prop::collection::vec(any_entry(), 0..8),
        at in any::<prop::sample::Index>(),
        delay in 1..i32::MAX,
        values in prop::array::uniform14(prop::option::of(prop::collection::vec(any::<u8>(), 8..20))),
    ) {
        let build = |delay: i32, id: Option<Id>| {
            let (delay, id) = (delay.to_be_bytes(), id.map(Id::hex));
            let mut entries: Vec<_> =
                others.iter().map(|(name, tag, data)| Entry::new(name, Value { tag: *tag, data })).collect();
            entries.insert(at.index(others.len() + 1), Entry::new(DELAY, Value { tag: b'I', data: &delay }));
            entries.extend(id.iter().map(|id| Entry::new(ID, Value::text(id))));
            let headers = table::encode(entries);
            let properties = Property::ALL.into_iter().zip(&values).fold(Properties::default(), |all, (property, value)| {
                let value = value.as_deref().map(|value| match property {
                    Property::DeliveryMode | Property::Priority => &value[..1],
                    Property::Timestamp => &value[..8],
                    _ => value,
                });
                all.with(property, value)
            });
            properties.with(Property::Headers, &headers[..]).encode()
        };
        let sent = build(delay, None);
        let properties = Properties::parse(&sent)?;
        prop_assert_eq!(&properties.encode(), &sent);
        let headers = Request::read(&properties, None, NOW)?.spend(properties.headers()?.entries());
        let released = with_id(&properties.with(Property::Headers, &headers[..]).encode(), Id(42))?;
        prop_assert_eq!(id_of(&released), Some(Id(42)));
        prop_assert_eq!(released, build(-delay, Some(Id(42))));
    }
}
