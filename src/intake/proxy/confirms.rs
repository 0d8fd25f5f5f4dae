//! Renumbers one channel's confirms. The client counts every publish; the broker sees only the forwarded ones.

use std::collections::VecDeque;

use crate::amqp::method::Confirm;

#[derive(Debug, Default)]
pub struct Confirms {
    last_client_tag: u64,
    last_broker_tag: u64,
    /// The client's tags of the held publishes that are not yet stored.
    held: VecDeque<u64>,
    /// The broker's tag and the client's, of the forwarded publishes that are not yet confirmed.
    forwarded: VecDeque<(u64, u64)>,
}

impl Confirms {
    pub fn handle_held(&mut self) {
        self.last_client_tag += 1;
        self.held.push_back(self.last_client_tag);
    }

    pub fn handle_forwarded(&mut self) {
        self.last_client_tag += 1;
        self.last_broker_tag += 1;
        self.forwarded.push_back((self.last_broker_tag, self.last_client_tag));
    }

    pub fn awaits_broker(&self) -> bool {
        !self.forwarded.is_empty()
    }

    /// The oldest `count` held publishes are durable, or have failed. Returns what to tell the client.
    pub fn handle_written(&mut self, count: usize, is_stored: bool) -> Vec<Confirm> {
        let tags = self.held.drain(..count.min(self.held.len())).collect();
        self.announce(tags, is_stored)
    }

    /// Returns what to tell the client.
    pub fn handle_broker(&mut self, confirm: Confirm) -> Vec<Confirm> {
        let first = if confirm.multiple { 0 } else { self.forwarded.partition_point(|(tag, _)| *tag < confirm.tag) };
        let count = self.forwarded.range(first..).take_while(|(tag, _)| confirm.covers(*tag)).count();
        let tags = self.forwarded.drain(first..first + count).map(|(_, tag)| tag).collect();
        self.announce(tags, confirm.ack)
    }

    /// One `multiple` covers the tags below every open one. The rest go singly.
    fn announce(&self, tags: Vec<u64>, ack: bool) -> Vec<Confirm> {
        let open = self.held.front().into_iter().chain(self.forwarded.front().map(|(_, tag)| tag));
        let lowest_open = open.min().copied().unwrap_or(u64::MAX);
        let (together, singly) = tags.split_at(tags.partition_point(|tag| *tag < lowest_open));
        let first = together.last().map(|&tag| Confirm { tag, multiple: together.len() > 1, ack });
        first.into_iter().chain(singly.iter().map(|&tag| Confirm { tag, multiple: false, ack })).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Hold,
        Forward,
        Store(usize, bool),
        Broker { pick: prop::sample::Index, multiple: bool, ack: bool },
        Reopen,
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            8 => Just(Step::Hold),
            8 => Just(Step::Forward),
            3 => (0..6usize, any::<bool>()).prop_map(|(count, is_stored)| Step::Store(count, is_stored)),
            5 => any::<(prop::sample::Index, bool, bool)>().prop_map(|(pick, multiple, ack)| Step::Broker { pick, multiple, ack }),
            1 => Just(Step::Reopen),
        ]
    }

    /// The client's unconfirmed tags, each with the broker's if the publish was forwarded.
    #[derive(Default)]
    struct Client {
        open: BTreeMap<u64, Option<u64>>,
        published: u64,
        forwarded: u64,
    }

    impl Client {
        /// Reads confirms as a client does, which must settle just `expected`, each once.
        fn expect(&mut self, confirms: Vec<Confirm>, expected: Vec<u64>, ack: bool) {
            let mut settled = Vec::<u64>::new();
            for confirm in confirms {
                assert!(confirm.ack == ack && self.open.contains_key(&confirm.tag));
                settled.extend(self.open.keys().filter(|tag| confirm.covers(**tag)));
                self.open.retain(|tag, _| !confirm.covers(*tag));
            }
            assert_eq!(settled, expected);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn each_publish_is_confirmed_once_as_soon_as_its_outcome_is_known(steps in prop::collection::vec(step(), 0..120)) {
            let (mut confirms, mut client) = (Confirms::default(), Client::default());
            for step in steps {
                match step {
                    Step::Hold => {
                        confirms.handle_held();
                        client.published += 1;
                        client.open.insert(client.published, None);
                    }
                    Step::Forward => {
                        confirms.handle_forwarded();
                        (client.published, client.forwarded) = (client.published + 1, client.forwarded + 1);
                        client.open.insert(client.published, Some(client.forwarded));
                    }
                    Step::Store(count, is_stored) => {
                        let held = client.open.iter().filter(|(_, broker)| broker.is_none()).map(|(tag, _)| *tag);
                        let expected = held.take(count).collect();
                        client.expect(confirms.handle_written(count, is_stored), expected, is_stored);
                    }
                    Step::Broker { pick, multiple, ack } => {
                        let confirm = Confirm { tag: pick.index(client.forwarded as usize + 1) as u64, multiple, ack };
                        let covered = client.open.iter().filter(|(_, broker)| broker.is_some_and(|tag| confirm.covers(tag)));
                        let expected = covered.map(|(tag, _)| *tag).collect();
                        client.expect(confirms.handle_broker(confirm), expected, ack);
                    }
                    Step::Reopen => (confirms, client) = Default::default(),
                }
            }
        }
    }
}
