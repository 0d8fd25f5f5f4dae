//! Finds out when all that was in a queue has been delivered, without putting a marker into it.
//!
//! The consumer's own channel asks how many messages are ready, again and again, one question at a time. An answer
//! can overtake deliveries that the queue had sent before it, but the answer after that cannot. So a barrier falls
//! one answer after a count of zero; or, in a queue that never runs empty, once as many more messages have come.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// A question that is already under way says nothing about this barrier.
    Unasked,
    Asked,
    /// This many were ready, and others may still be on their way.
    Counted(u32),
    /// At most this many are left, and they come before any later message of the lowest priority.
    Left(u32),
}

pub struct Barriers<W> {
    waiting: Vec<(W, Stage)>,
    is_asking: bool,
}

impl<W> Default for Barriers<W> {
    fn default() -> Self {
        Self { waiting: Vec::new(), is_asking: false }
    }
}

impl<W> Barriers<W> {
    pub fn add(&mut self, waiter: W) {
        self.waiting.push((waiter, Stage::Unasked));
    }

    pub fn retain(&mut self, still_waits: impl Fn(&W) -> bool) {
        self.waiting.retain(|(waiter, _)| still_waits(waiter));
    }

    pub fn has_question(&self) -> bool {
        !self.is_asking && !self.waiting.is_empty()
    }

    /// Whether all wait for a backlog, so that asking at once would only slow it down.
    pub fn can_wait(&self) -> bool {
        self.waiting.iter().all(|(_, stage)| matches!(stage, Stage::Counted(1..) | Stage::Left(1..)))
    }

    pub fn handle_question(&mut self) {
        self.is_asking = true;
        self.waiting
            .iter_mut()
            .filter(|(_, stage)| *stage == Stage::Unasked)
            .for_each(|(_, stage)| *stage = Stage::Asked);
    }

    /// `ready` is `None` if the queue could not say. Returns those whose barrier has fallen.
    pub fn handle_answer(&mut self, ready: Option<u32>) -> impl Iterator<Item = W> {
        self.is_asking = false;
        for (_, stage) in &mut self.waiting {
            *stage = match (*stage, ready) {
                (Stage::Asked, Some(ready)) => Stage::Counted(ready),
                (Stage::Counted(left) | Stage::Left(left), Some(ready)) if ready < left => Stage::Counted(ready),
                (Stage::Counted(left), _) => Stage::Left(left),
                (stage, _) => stage,
            };
        }
        self.waiting.extract_if(.., |(_, stage)| *stage == Stage::Left(0)).map(|(waiter, _)| waiter)
    }

    pub fn handle_delivery(&mut self, priority: u8) {
        for (_, stage) in self.waiting.iter_mut().filter(|_| priority == 0) {
            if let Stage::Left(left) = stage {
                *left = left.saturating_sub(1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(barriers: &mut Barriers<char>, ready: Option<u32>) -> String {
        assert!(barriers.has_question());
        barriers.handle_question();
        barriers.handle_answer(ready).collect()
    }

    #[test]
    fn a_barrier_falls_one_answer_after_the_queue_was_seen_empty() {
        let mut barriers = Barriers::default();
        barriers.add('a');
        assert_eq!(ask(&mut barriers, None), "");
        barriers.handle_question();
        barriers.add('b');
        assert_eq!(barriers.handle_answer(Some(0)).count(), 0);
        assert_eq!(ask(&mut barriers, Some(7)), "a");
        assert_eq!(ask(&mut barriers, Some(0)), "");
        assert_eq!(ask(&mut barriers, Some(9)), "b");
        assert!(!barriers.has_question());
    }

    #[test]
    fn in_a_busy_queue_only_deliveries_that_cannot_have_overtaken_count() {
        let mut barriers = Barriers::default();
        barriers.add('a');
        assert_eq!(ask(&mut barriers, Some(2)), "");
        barriers.handle_delivery(0);
        assert_eq!(ask(&mut barriers, Some(50)), "");
        barriers.handle_delivery(5);
        barriers.handle_delivery(0);
        assert_eq!(ask(&mut barriers, Some(50)), "");
        barriers.handle_delivery(0);
        assert_eq!(ask(&mut barriers, Some(50)), "a");
    }
}
