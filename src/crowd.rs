//! Shares a budget of memory among the tasks that are busy, so that the total does not grow with their number.

use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Debug, Default)]
pub struct Crowd(AtomicUsize);

/// One task's place in a crowd.
#[derive(Debug)]
pub struct Member {
    crowd: &'static Crowd,
    is_busy: bool,
}

impl Crowd {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub fn join(&'static self) -> Member {
        Member { crowd: self, is_busy: false }
    }
}

impl Member {
    /// However many are busy, each gets this fraction, so that none has to wait for another.
    const SMALLEST_SHARE: usize = 32;

    pub fn set_busy(&mut self, is_busy: bool) {
        match (std::mem::replace(&mut self.is_busy, is_busy), is_busy) {
            (false, true) => _ = self.crowd.0.fetch_add(1, Ordering::Relaxed),
            (true, false) => _ = self.crowd.0.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
    }

    pub fn share_of(&self, total: usize) -> usize {
        let busy = self.crowd.0.load(Ordering::Relaxed) + usize::from(!self.is_busy);
        total / busy.clamp(1, Self::SMALLEST_SHARE)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.set_busy(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_busy_take_a_share_and_nobody_is_left_without() {
        static CROWD: Crowd = Crowd::new();
        let mut members: Vec<_> = (0..100).map(|_| CROWD.join()).collect();
        assert_eq!(members[0].share_of(6400), 6400);
        members[0].set_busy(true);
        assert_eq!((members[0].share_of(6400), members[1].share_of(6400)), (6400, 3200));
        members.iter_mut().for_each(|member| member.set_busy(true));
        assert_eq!(members[0].share_of(6400), 200);
        members.truncate(1);
        assert_eq!(members[0].share_of(6400), 6400);
    }
}
