//! Where each n-gram of a growing text first occurs.

use hashbrown::HashTable;

#[derive(Clone)]
pub struct Index {
    /// For each n from 1: the end of each distinct n-gram's first occurrence. The text itself holds the keys.
    tables: Vec<HashTable<u32>>,
    /// The last end that was entered.
    entered: usize,
}

fn hash(ngram: &[u32]) -> u64 {
    ngram.iter().fold(0x243f_6a88_85a3_08d3, |hash, &token| {
        let product = u128::from(hash ^ u64::from(token)) * 0x9e37_79b9_7f4a_7c15;
        product as u64 ^ (product >> 64) as u64
    })
}

/// For slices this short, a call to `memcmp` would cost more than it saves.
pub fn same(a: &[u32], b: &[u32]) -> bool {
    a.iter().zip(b).all(|(a, b)| a == b)
}

impl Index {
    pub fn new(max_ngram: usize) -> Self {
        Self { tables: vec![HashTable::new(); max_ngram], entered: 0 }
    }

    pub fn clear(&mut self) {
        self.tables.iter_mut().for_each(HashTable::clear);
        self.entered = 0;
    }

    /// Enters the n-grams that have got a following token since the last call. None is ever overwritten.
    pub fn update(&mut self, tokens: &[u32]) {
        if self.entered + 1 >= tokens.len() {
            return;
        }
        for (table, n) in self.tables.iter_mut().zip(1..) {
            let ngram = |end: u32| &tokens[end as usize - n..end as usize];
            let ends = n.max(self.entered + 1) as u32..tokens.len() as u32;
            // Growing would read the whole text again, out of order. Single tokens are too few for that to matter.
            table.reserve(if n > 1 { ends.len() } else { 0 }, |&end| hash(ngram(end)));
            for end in ends {
                let is_same = |&other: &u32| same(ngram(other), ngram(end));
                table.entry(hash(ngram(end)), is_same, |&end| hash(ngram(end))).or_insert(end);
            }
        }
        self.entered = tokens.len() - 1;
    }

    /// The end of the first occurrence of `query`.
    pub fn find(&self, tokens: &[u32], query: &[u32]) -> Option<usize> {
        let is_query = |&end: &u32| same(&tokens[end as usize - query.len()..], query);
        self.tables[query.len() - 1].find(hash(query), is_query).map(|&end| end as usize)
    }

    pub fn bytes(&self) -> usize {
        self.tables.iter().map(HashTable::allocation_size).sum()
    }
}
