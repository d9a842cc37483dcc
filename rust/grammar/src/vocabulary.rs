//! The bytes of a vocabulary as a tree, so that one refused byte rules out every token that starts that way.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;

use crate::dfa::Dfa;
use crate::lexeme::Singles;

pub const ROOT: u32 = 0;
/// What can follow a JSON value or key.
const SEPARATORS: &[u8] = b" ,:]}";

/// A node's children are neighbours, in the order of their bytes.
pub struct Trie {
    bytes: Vec<u8>,
    first_child: Vec<u32>,
    /// The tokens that end at each node, in `ids`.
    ends: Vec<Range<u32>>,
    ids: Vec<u32>,
}

/// A node that a [`Dfa`] takes, the state there, and the characters counted on the way.
#[derive(Clone, Copy)]
pub struct Hit {
    pub node: u32,
    pub state: u32,
    pub chars: u32,
}

impl Trie {
    fn new(mut texts: Vec<(&[u8], u32)>) -> Self {
        texts.retain(|text| !text.0.is_empty());
        texts.sort_unstable();
        let ids = texts.iter().map(|text| text.1).collect();
        let mut trie = Self { bytes: vec![0], first_child: Vec::new(), ends: Vec::new(), ids };
        let mut nodes = vec![(0..texts.len(), 0)];
        while let Some((range, depth)) = nodes.get(trie.ends.len()).cloned() {
            let mut at = range.start + texts[range.clone()].partition_point(|text| text.0.len() == depth);
            trie.ends.push(range.start as u32..at as u32);
            trie.first_child.push(nodes.len() as u32);
            for same in texts[at..range.end].chunk_by(|a, b| a.0[depth] == b.0[depth]) {
                trie.bytes.push(same[0].0[depth]);
                nodes.push((at..at + same.len(), depth + 1));
                at += same.len();
            }
        }
        trie.first_child.push(nodes.len() as u32);
        trie
    }

    pub fn ids(&self, node: u32) -> &[u32] {
        let Range { start, end } = self.ends[node as usize];
        &self.ids[start as usize..end as usize]
    }

    /// Those whose bytes are from `first` to `last`.
    pub fn children(&self, node: u32, first: u8, last: u8) -> Range<u32> {
        let (start, end) = (self.first_child[node as usize], self.first_child[node as usize + 1]);
        let bytes = &self.bytes[start as usize..end as usize];
        let below = bytes.partition_point(|&byte| byte < first);
        start + below as u32..start + (below + bytes[below..].partition_point(|&byte| byte <= last)) as u32
    }

    pub fn is_leaf(&self, node: u32) -> bool {
        self.first_child[node as usize] == self.first_child[node as usize + 1]
    }

    /// Adds the nodes below `from` at which a token ends or the `dfa` accepts.
    pub fn walk(&self, dfa: &Dfa, from: Hit, hits: &mut Vec<Hit>) {
        let (mut waiting, mut next) = (vec![from], Vec::new());
        while !waiting.is_empty() {
            for at in waiting.drain(..) {
                let edges = dfa.edges(at.state);
                let children = match edges {
                    [] => 0..0,
                    [only] => self.children(at.node, only.first, only.last),
                    _ => self.first_child[at.node as usize]..self.first_child[at.node as usize + 1],
                };
                let mut edges = edges.iter().peekable();
                for node in children {
                    let byte = self.bytes[node as usize];
                    while edges.next_if(|edge| edge.last < byte).is_some() {}
                    let Some(edge) = edges.peek().filter(|edge| edge.first <= byte) else { continue };
                    let hit = Hit { node, state: edge.next, chars: at.chars + u32::from(edge.counts) };
                    hits.extend((!self.ends[node as usize].is_empty() || dfa.accepts(edge.next)).then_some(hit));
                    next.extend((!self.is_leaf(node)).then_some(hit));
                }
            }
            std::mem::swap(&mut waiting, &mut next);
        }
    }
}

/// All that the vocabulary does from one state of a [`Dfa`]. It holds wherever in a schema that state is met.
pub struct Walk {
    /// Tells it from every other.
    pub key: u64,
    /// The tokens that end within it, by their state and their characters, in that order.
    pub groups: Vec<((u32, u32), Vec<u32>)>,
    /// Where it accepts, and some token goes on with what can follow.
    pub exits: Vec<Hit>,
}

impl Walk {
    pub fn new(trie: &Trie, dfa: &Dfa, hits: &[Hit]) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(1);
        let mut groups = HashMap::<_, Vec<u32>>::new();
        for hit in hits.iter().filter(|hit| !trie.ids(hit.node).is_empty()) {
            groups.entry((hit.state, hit.chars)).or_default().extend(trie.ids(hit.node));
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_unstable_by_key(|group| group.0);
        let goes_on = |hit: &Hit| SEPARATORS.iter().any(|&byte| !trie.children(hit.node, byte, byte).is_empty());
        let exits = hits.iter().copied().filter(|hit| dfa.accepts(hit.state) && goes_on(hit)).collect();
        Self { key: MADE.fetch_add(1, Ordering::Relaxed), groups, exits }
    }

    pub fn bytes(&self) -> usize {
        let tokens: usize = self.groups.iter().map(|group| group.1.capacity()).sum();
        tokens * size_of::<u32>() + size_of_val(&self.groups[..]) + size_of_val(&self.exits[..])
    }
}

/// Automata share it.
pub struct Vocabulary {
    pieces: Vec<Box<[u8]>>,
    pub(crate) singles: Singles,
    pub(crate) tokens: Trie,
    /// The ends of tokens, from each separator inside them.
    pub(crate) tails: Trie,
    /// By the states inside any string.
    pub(crate) plain_walks: Mutex<HashMap<u32, Arc<Walk>>>,
}

impl Vocabulary {
    /// `pieces[id]` is what the id decodes to, or empty if it is never allowed.
    pub fn new(pieces: Vec<Box<[u8]>>) -> Self {
        let (mut singles, mut tails) = ([false; 256], Vec::new());
        for piece in &pieces {
            if let [byte] = **piece {
                singles[byte as usize] = true;
            }
            tails.extend((1..piece.len()).filter(|&at| SEPARATORS.contains(&piece[at])).map(|at| (&piece[at..], 0)));
        }
        let (tokens, tails) = (Trie::new(pieces.iter().map(|piece| &**piece).zip(0..).collect()), Trie::new(tails));
        Self { pieces, singles, tokens, tails, plain_walks: Mutex::default() }
    }

    pub fn size(&self) -> usize {
        self.pieces.len()
    }

    pub(crate) fn piece(&self, token: u32) -> &[u8] {
        self.pieces.get(token as usize).map_or(&[], |piece| piece)
    }
}
