//! The bytes of a vocabulary as a tree, so that one refused byte rules out every token that starts that way.

use std::ops::Range;

struct Node {
    byte: u8,
    /// The bytes before this one.
    depth: u32,
    /// The first node that is not below this one.
    after: u32,
    /// The tokens that end here, in `ids`.
    ends: Range<u32>,
}

/// Each node comes before those below it.
pub struct Trie {
    nodes: Vec<Node>,
    ids: Vec<u32>,
}

impl Trie {
    /// Empty tokens are left out.
    pub fn new(tokens: &[impl AsRef<[u8]>]) -> Self {
        let bytes = |id: u32| tokens[id as usize].as_ref();
        let mut ids: Vec<_> = (0..tokens.len() as u32).filter(|&id| !bytes(id).is_empty()).collect();
        ids.sort_by_key(|&id| bytes(id));
        let (mut nodes, mut path) = (Vec::<Node>::new(), Vec::<usize>::new());
        for (&id, index) in ids.iter().zip(0..) {
            let shared = path.iter().zip(bytes(id)).take_while(|&(&node, &byte)| nodes[node].byte == byte).count();
            path.truncate(shared);
            for (&byte, depth) in bytes(id).iter().zip(0..).skip(shared) {
                path.push(nodes.len());
                nodes.push(Node { byte, depth, after: 0, ends: index..index });
            }
            let after = nodes.len() as u32;
            path.iter().for_each(|&node| nodes[node].after = after);
            nodes[path[path.len() - 1]].ends.end = index + 1;
        }
        Self { nodes, ids }
    }

    /// Calls `found(ids, state)` for the tokens whose bytes `step` takes from `start`. Returns the steps tried.
    pub fn walk<S: Copy>(
        &self,
        start: S,
        step: impl Fn(S, u8) -> Option<S>,
        mut found: impl FnMut(&[u32], S),
    ) -> usize {
        let (mut states, mut index, mut steps) = (vec![start], 0, 0);
        while let Some(node) = self.nodes.get(index) {
            steps += 1;
            states.truncate(node.depth as usize + 1);
            let Some(state) = step(states[node.depth as usize], node.byte) else {
                index = node.after as usize;
                continue;
            };
            if !node.ends.is_empty() {
                found(&self.ids[node.ends.start as usize..node.ends.end as usize], state);
            }
            states.push(state);
            index += 1;
        }
        steps
    }
}
