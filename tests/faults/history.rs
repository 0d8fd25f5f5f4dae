//! What the clients saw, and the checker that judges it. Times are epoch milliseconds on the one shared clock.

use std::collections::BTreeMap;

/// Everything about one message.
#[derive(Clone, Debug, Default)]
pub struct Story {
    /// The time just before it was sent, plus its delay.
    pub due: i64,
    pub confirmed: bool,
    pub revocation: Option<Revocation>,
    pub deliveries: Vec<Delivery>,
}

/// How an attempt to take a confirmed message back has ended.
#[derive(Clone, Copy, Debug)]
pub enum Revocation {
    /// No answer, so it may have worked or not.
    Unanswered,
    /// A cancel or a replacement was confirmed. It must win if that was before the due time.
    Confirmed { at: i64 },
    /// The admin API said that it will never be delivered.
    Cancelled,
    /// The admin API said that it is not pending, which is false before the due time.
    NotPending { at: i64 },
}

#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    pub at: i64,
    /// The queue handed it out before. That is no repeat of Holdover's.
    pub redelivered: bool,
}

/// By the number that is the message's body.
#[derive(Clone, Debug, Default)]
pub struct History(pub BTreeMap<u64, Story>);

/// Counts, and the numbers of the messages that broke a promise.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub sent: usize,
    pub confirmed: usize,
    /// Those that had to stay undelivered.
    pub revoked: usize,
    pub delivered: usize,
    pub repeats: usize,
    pub lost: Vec<u64>,
    pub early: Vec<u64>,
    pub delivered_though_revoked: Vec<u64>,
    pub falsely_not_pending: Vec<u64>,
}

impl Verdict {
    pub fn violations(&self) -> impl Iterator<Item = &u64> {
        [&self.lost, &self.early, &self.delivered_though_revoked, &self.falsely_not_pending].into_iter().flatten()
    }
}

impl Story {
    fn is_revoked(&self) -> bool {
        match self.revocation {
            Some(Revocation::Confirmed { at }) => at < self.due,
            revocation => matches!(revocation, Some(Revocation::Cancelled)),
        }
    }

    fn must_arrive(&self) -> bool {
        self.confirmed && matches!(self.revocation, None | Some(Revocation::NotPending { .. }))
    }
}

impl History {
    pub fn check(&self) -> Verdict {
        let those = |test: fn(&Story) -> bool| -> Vec<u64> {
            self.0.iter().filter(|(_, story)| test(story)).map(|(number, _)| *number).collect()
        };
        let copies = |story: &Story| story.deliveries.iter().filter(|delivery| !delivery.redelivered).count();
        Verdict {
            sent: self.0.len(),
            confirmed: those(|story| story.confirmed).len(),
            revoked: those(Story::is_revoked).len(),
            delivered: those(|story| !story.deliveries.is_empty()).len(),
            repeats: self.0.values().map(|story| copies(story).saturating_sub(1)).sum(),
            lost: those(|story| story.must_arrive() && story.deliveries.is_empty()),
            early: those(|story| story.deliveries.iter().any(|delivery| delivery.at < story.due)),
            delivered_though_revoked: those(|story| story.is_revoked() && !story.deliveries.is_empty()),
            falsely_not_pending: those(
                |story| matches!(story.revocation, Some(Revocation::NotPending { at }) if at < story.due),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DUE: i64 = 1000;
    const ON_TIME: Delivery = Delivery { at: DUE, redelivered: false };

    /// One story of each kind that keeps the promises.
    fn sound() -> History {
        let story = |confirmed, revocation, deliveries: &[Delivery]| Story {
            due: DUE,
            confirmed,
            revocation,
            deliveries: deliveries.into(),
        };
        let stories = [
            story(true, None, &[ON_TIME]),
            story(true, Some(Revocation::Confirmed { at: DUE - 1 }), &[]),
            story(true, Some(Revocation::Cancelled), &[]),
            story(true, Some(Revocation::NotPending { at: DUE }), &[ON_TIME]),
            story(true, None, &[ON_TIME, ON_TIME, Delivery { redelivered: true, ..ON_TIME }]),
            story(false, None, &[]),
            story(false, None, &[ON_TIME]),
            story(true, Some(Revocation::Unanswered), &[]),
            story(true, Some(Revocation::Unanswered), &[ON_TIME]),
            story(true, Some(Revocation::Confirmed { at: DUE }), &[]),
            story(true, Some(Revocation::Confirmed { at: DUE }), &[ON_TIME]),
        ];
        History((0..).zip(stories).collect())
    }

    fn planted(number: u64, plant: impl FnOnce(&mut Story)) -> Verdict {
        let mut history = sound();
        plant(history.0.get_mut(&number).unwrap());
        let verdict = history.check();
        assert!(verdict.violations().eq([&number]), "{verdict:?}");
        verdict
    }

    #[test]
    fn a_sound_history_passes_with_its_repeats_counted() {
        let counts = Verdict { sent: 11, confirmed: 9, revoked: 2, delivered: 6, repeats: 1, ..Verdict::default() };
        assert_eq!(sound().check(), counts);
    }

    #[test]
    fn a_planted_loss_is_caught() {
        for number in [0, 3] {
            assert_eq!(planted(number, |story| story.deliveries.clear()).lost, [number]);
        }
    }

    #[test]
    fn a_planted_early_delivery_is_caught() {
        assert_eq!(planted(4, |story| story.deliveries[1].at -= 1).early, [4]);
    }

    #[test]
    fn a_planted_delivery_after_a_cancel_is_caught() {
        for number in [1, 2] {
            assert_eq!(planted(number, |story| story.deliveries.push(ON_TIME)).delivered_though_revoked, [number]);
        }
    }

    #[test]
    fn a_planted_false_answer_is_caught() {
        let too_soon = Some(Revocation::NotPending { at: DUE - 1 });
        assert_eq!(planted(3, |story| story.revocation = too_soon).falsely_not_pending, [3]);
    }
}
