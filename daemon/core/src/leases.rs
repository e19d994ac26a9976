//! Shares the pin cap among the workers.
//!
//! A worker may lock up to the largest lease that it has not yet given up. Only bytes that no
//! worker may lock are leased again, so what is locked never sums to more than the cap.

use std::collections::{BTreeMap, VecDeque};

use berth_plan::PinDemand;

use crate::WorkerId;

/// All sizes inside are in pages.
#[derive(Debug)]
pub struct Leases {
    page: u64,
    cap: u64,
    accounts: BTreeMap<WorkerId, Account>,
}

#[derive(Debug, Default)]
struct Account {
    minimum: u64,
    maximum: u64,
    /// The lease that the worker is known to keep within, then those it has yet to acknowledge.
    /// Empty until the worker starts.
    leases: VecDeque<u64>,
}

impl Account {
    fn may_lock(&self) -> u64 {
        self.leases.iter().copied().max().unwrap_or(0)
    }
}

impl Leases {
    pub fn new(cap: u64, page: u64) -> Self {
        Self {
            page,
            cap: cap / page,
            accounts: BTreeMap::new(),
        }
    }

    pub fn cap(&self) -> u64 {
        self.cap * self.page
    }

    pub fn set_cap(&mut self, cap: u64) {
        self.cap = cap / self.page;
    }

    /// What a minimum lease takes of the cap.
    pub fn whole_pages(&self, bytes: u64) -> u64 {
        bytes.next_multiple_of(self.page)
    }

    /// Enters a worker, or changes what it asks for. `limit` is its policy's `pin`.
    pub fn claim(&mut self, worker: WorkerId, demand: PinDemand, limit: Option<u64>) {
        let account = self.accounts.entry(worker).or_default();
        let limit = limit.map_or(u64::MAX, |limit| limit / self.page);
        account.minimum = demand.min.div_ceil(self.page).min(limit);
        account.maximum = demand.max.div_ceil(self.page).clamp(account.minimum, limit);
    }

    /// Call it once the worker is reaped, or will never start.
    pub fn release(&mut self, worker: WorkerId) {
        self.accounts.remove(&worker);
    }

    pub fn minimum(&self, worker: WorkerId) -> u64 {
        self.accounts
            .get(&worker)
            .map_or(0, |account| account.minimum * self.page)
    }

    /// The lease that the worker was told last.
    pub fn lease(&self, worker: WorkerId) -> u64 {
        let last = self
            .accounts
            .get(&worker)
            .and_then(|account| account.leases.back());
        last.map_or(0, |pages| pages * self.page)
    }

    /// The worker's first lease, once the others have given up enough for its whole share. If it is
    /// `overdue`, its minimum is enough.
    pub fn start(&mut self, worker: WorkerId, overdue: bool) -> Option<u64> {
        let share = *self.shares().get(&worker)?;
        let least = if overdue {
            share.min(self.accounts[&worker].minimum)
        } else {
            share
        };
        (least <= self.unleased()).then(|| self.offer(worker, share.min(self.unleased())))
    }

    /// Moves each running worker towards its share, and gives the new leases to send. A worker
    /// gets one change at a time.
    pub fn rebalance(&mut self) -> Vec<(WorkerId, u64)> {
        let mut changes = Vec::new();
        for (worker, share) in self.shares() {
            let leases = &self.accounts[&worker].leases;
            if leases.len() == 1 {
                let next = share.min(leases[0] + self.unleased());
                if next != leases[0] {
                    changes.push((worker, self.offer(worker, next)));
                }
            }
        }
        changes
    }

    /// Expects one more acknowledgement, of a message that changes only the worker's other settings.
    pub fn repeat(&mut self, worker: WorkerId) {
        self.offer(worker, self.lease(worker) / self.page);
    }

    /// The worker now keeps within the oldest lease that it had not acknowledged.
    pub fn acknowledge(&mut self, worker: WorkerId) {
        if let Some(account) = self
            .accounts
            .get_mut(&worker)
            .filter(|account| account.leases.len() > 1)
        {
            account.leases.pop_front();
        }
    }

    /// The largest lease that the worker has not given up.
    pub fn may_lock(&self, worker: WorkerId) -> u64 {
        self.accounts.get(&worker).map_or(0, Account::may_lock) * self.page
    }

    /// Whether the worker may still lock more than it was told last.
    pub fn is_shrinking(&self, worker: WorkerId) -> bool {
        self.may_lock(worker) > self.lease(worker)
    }

    /// Whether the worker has acknowledged everything that it was told.
    pub fn has_acknowledged_all(&self, worker: WorkerId) -> bool {
        let account = self.accounts.get(&worker);
        account.is_none_or(|account| account.leases.len() <= 1)
    }

    fn offer(&mut self, worker: WorkerId, pages: u64) -> u64 {
        self.accounts
            .entry(worker)
            .or_default()
            .leases
            .push_back(pages);
        pages * self.page
    }

    fn unleased(&self) -> u64 {
        self.cap
            .saturating_sub(self.accounts.values().map(Account::may_lock).sum())
    }

    /// Each gets its minimum. Then all rise to one level, each stopping at its maximum.
    fn shares(&self) -> BTreeMap<WorkerId, u64> {
        let at = |level: u64, account: &Account| level.clamp(account.minimum, account.maximum);
        let fits = |level| {
            self.accounts
                .values()
                .map(|account| at(level, account))
                .sum::<u64>()
                <= self.cap
        };
        let (mut level, mut too_high) = (0, self.cap + 1);
        while level + 1 < too_high {
            let middle = level.midpoint(too_high);
            if fits(middle) {
                level = middle;
            } else {
                too_high = middle;
            }
        }
        // Minimums as measured can outgrow the cap. The newest worker then goes short.
        let mut left = self.cap;
        let shares = self.accounts.iter().map(|(&worker, account)| {
            let share = at(level, account).min(left);
            left -= share;
            (worker, share)
        });
        shares.collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tests::seeded;

    const PAGE: u64 = 4096;

    fn demand(min: u64, max: u64) -> PinDemand {
        PinDemand { min, max }
    }

    fn settle(leases: &mut Leases) {
        while let changes @ [_, ..] = &leases.rebalance()[..] {
            changes
                .iter()
                .for_each(|&(worker, _)| leases.acknowledge(worker));
        }
    }

    #[test]
    fn a_newcomer_starts_only_after_the_shrink_is_acknowledged() {
        let (old, new) = (WorkerId(1), WorkerId(2));
        let mut leases = Leases::new(100 * PAGE, PAGE);
        leases.claim(old, demand(0, 500 * PAGE), None);
        assert_eq!(leases.start(old, false), Some(100 * PAGE));
        leases.claim(new, demand(PAGE, 500 * PAGE), None);
        assert_eq!(leases.rebalance(), [(old, 50 * PAGE)]);
        assert!(leases.is_shrinking(old));
        assert_eq!(leases.start(new, false), None);
        leases.acknowledge(old);
        assert_eq!(leases.start(new, false), Some(50 * PAGE));
        leases.release(old);
        assert_eq!(leases.rebalance(), [(new, 100 * PAGE)]);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn shares_are_max_min_fair(
            spare in 0..400 * PAGE,
            asked in prop::collection::vec((0..20 * PAGE, 0..200 * PAGE, prop::option::of(20 * PAGE..200 * PAGE)), 1..6),
        ) {
            let cap = spare + asked.iter().map(|(minimum, ..)| minimum.next_multiple_of(PAGE)).sum::<u64>();
            let mut leases = Leases::new(cap, PAGE);
            for (id, &(minimum, extra, limit)) in (0..).zip(&asked) {
                leases.claim(WorkerId(id), demand(minimum, minimum + extra), limit);
                settle(&mut leases);
                prop_assert!(leases.start(WorkerId(id), false).is_some());
            }
            settle(&mut leases);

            let given: Vec<_> = (0..).zip(&asked).map(|(id, _)| leases.lease(WorkerId(id))).collect();
            let total: u64 = given.iter().sum();
            prop_assert!(total <= cap);
            for (&lease, &(minimum, extra, limit)) in given.iter().zip(&asked) {
                let most = (minimum + extra).next_multiple_of(PAGE).min(limit.unwrap_or(u64::MAX) / PAGE * PAGE);
                prop_assert!(lease % PAGE == 0 && (minimum..=most).contains(&lease));
                if lease < most {
                    // Whoever is short leaves under a page each unused, and nobody above their
                    // minimum has more.
                    prop_assert!(cap - total < PAGE * asked.len() as u64);
                    for (&other, (minimum, ..)) in given.iter().zip(&asked) {
                        prop_assert!(other <= lease.max(minimum.next_multiple_of(PAGE)));
                    }
                }
            }
        }
    }
}
