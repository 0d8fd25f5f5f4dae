//! Any bytes from a peer are cut into frames that add up to them, or refused.
#![no_main]

use bytes::BytesMut;
use holdover::amqp::content::Assembler;
use holdover::amqp::frame::{self, Frame, MIN_FRAME_MAX};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    frame::peek_methods(input).count();
    let (mut buffer, mut assembler, mut passed) = (BytesMut::from(input), Assembler::default(), Vec::new());
    while let Ok(Some(frame)) = Frame::split(&mut buffer, MIN_FRAME_MAX) {
        passed.extend_from_slice(frame.raw());
        let _ = (frame.method(), frame.decode(), frame.content_header());
        if let Ok(Some(content)) = assembler.push(frame) {
            assert!(content.properties().len() + content.body().len() < passed.len());
        }
    }
    assert!(input.starts_with(&passed));
});
