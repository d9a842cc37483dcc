//! Where each n-gram of a growing text first occurs.
//!
//! A long text's tables lie outside the caches, so a look-up is all waiting for memory. These have everything in one
//! slot whose address is known ahead, which lets a batch ask for all its rows' lines at once.

use bytemuck::{Pod, Zeroable};

use crate::kernels::prefetch;
use crate::memory::Scattered;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Slot {
    hash: u32,
    /// Where the n-gram ends in the text, which holds the key. 0 if the slot is free.
    end: u32,
}

/// Linear probing, at most half full.
#[derive(Clone, Default)]
struct Table {
    slots: Scattered<Slot>,
    len: usize,
}

impl Table {
    fn home(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.slots.len() as u64) >> 32) as usize
    }

    /// The first slot that is free, or has the hash and an end for which `is_key` holds.
    fn probe(&self, hash: u32, is_key: impl Fn(usize) -> bool) -> Option<usize> {
        let (slots, home) = (&*self.slots, self.home(hash));
        let stops = |&index: &usize| match slots[index] {
            Slot { end: 0, .. } => true,
            slot => slot.hash == hash && is_key(slot.end as usize),
        };
        (home..slots.len()).chain(0..home).find(stops)
    }

    fn get(&self, hash: u32, is_key: impl Fn(usize) -> bool) -> Option<usize> {
        self.probe(hash, is_key).map(|index| self.slots[index].end as usize).filter(|&end| end > 0)
    }

    /// Never overwrites.
    fn insert(&mut self, slot: Slot, is_key: impl Fn(usize) -> bool) {
        let index = self.probe(slot.hash, is_key).expect("room was reserved");
        if self.slots[index].end == 0 {
            (self.slots[index], self.len) = (slot, self.len + 1);
        }
    }

    fn reserve(&mut self, more: usize) {
        if 2 * (self.len + more) > self.slots.len() {
            let slots = Scattered::at_least(2 * (self.len + more.max(self.len).max(32)));
            let old = std::mem::replace(self, Self { slots, len: 0 });
            old.slots.iter().filter(|slot| slot.end > 0).for_each(|&slot| self.insert(slot, |_| false));
        }
    }
}

#[derive(Clone)]
pub struct Index {
    /// For each n from 1.
    tables: Vec<Table>,
    /// The last end that was entered.
    entered: usize,
}

fn hash(ngram: &[u32]) -> u32 {
    let mix = |hash: u64, &token: &u32| (hash.rotate_left(29) ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (ngram.iter().fold(1 << 60, mix) >> 32) as u32
}

/// For slices this short, a call to `memcmp` would cost more than it saves.
pub fn same(a: &[u32], b: &[u32]) -> bool {
    a.iter().zip(b).all(|(a, b)| a == b)
}

impl Index {
    pub fn new(max_ngram: usize) -> Self {
        Self { tables: vec![Table::default(); max_ngram], entered: 0 }
    }

    /// Keeps its memory.
    pub fn clear(&mut self) {
        for table in &mut self.tables {
            table.slots.fill(Slot::default());
            table.len = 0;
        }
        self.entered = 0;
    }

    /// Enters the n-grams that have got a following token since the last call.
    pub fn update(&mut self, tokens: &[u32]) {
        if self.entered + 1 >= tokens.len() {
            return;
        }
        for (table, n) in self.tables.iter_mut().zip(1..) {
            let ends = n.max(self.entered + 1)..tokens.len();
            // Distinct single tokens are few.
            table.reserve(if n > 1 { ends.len() } else { 0 });
            for end in ends {
                let ngram = &tokens[end - n..end];
                table.reserve(1);
                table.insert(Slot { hash: hash(ngram), end: end as u32 }, |other| same(&tokens[other - n..], ngram));
            }
        }
        self.entered = tokens.len() - 1;
    }

    /// The end of the first occurrence of `query`.
    pub fn find(&self, tokens: &[u32], query: &[u32]) -> Option<usize> {
        self.tables[query.len() - 1].get(hash(query), |end| same(&tokens[end - query.len()..], query))
    }

    /// Asks for the first line that [`Self::find`] reads.
    pub fn prefetch_slot(&self, query: &[u32]) {
        let table = &self.tables[query.len() - 1];
        prefetch(table.slots.as_ptr().wrapping_add(table.home(hash(query))).cast());
    }

    /// Where [`Self::find`] will all but surely end, going by the hash alone.
    pub fn guess(&self, query: &[u32]) -> Option<usize> {
        self.tables[query.len() - 1].get(hash(query), |_| true)
    }

    pub fn bytes(&self) -> usize {
        self.tables.iter().map(|table| size_of_val(&*table.slots)).sum()
    }
}
