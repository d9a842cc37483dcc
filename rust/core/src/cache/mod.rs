//! The f16 KV cache of one sequence.

use std::collections::VecDeque;
use std::ops::Range;

use crate::kernels::attention::{PAGE, Page};
use crate::model::spec::{LayerSpec, Spec};

/// The keys and values of one layer that owns them.
///
/// A sliding layer's pages form a ring: one that the window has left is used again for new positions. The ring widens
/// for the length of a long pass, because every row of that pass still needs its own window.
#[derive(Clone)]
pub struct LayerCache {
    spec: LayerSpec,
    /// The number of the first page that is still held.
    first_page: usize,
    pages: VecDeque<Page>,
    spare: Option<Page>,
}

impl LayerCache {
    pub fn new(spec: LayerSpec) -> Self {
        Self { spec, first_page: 0, pages: VecDeque::new(), spare: None }
    }

    /// The positions that a query at `position` sees.
    pub fn visible(&self, position: usize) -> Range<usize> {
        self.spec.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    pub fn page(&self, number: usize) -> &Page {
        &self.pages[number - self.first_page]
    }

    /// The pages that hold `positions`, which are added if they are new.
    pub fn pages_for(&mut self, positions: Range<usize>) -> &mut [Page] {
        let (first, end) = (positions.start / PAGE - self.first_page, positions.end.div_ceil(PAGE) - self.first_page);
        while self.pages.len() < end {
            let page = self.spare.take().unwrap_or_else(|| Page::new(self.spec.kv_heads, self.spec.head_dim));
            self.pages.push_back(page);
        }
        &mut self.pages.make_contiguous()[first..end]
    }

    /// Lets go of the pages that no query from `position` on can see.
    fn slide(&mut self, position: usize) {
        let left = self.visible(position).start / PAGE - self.first_page;
        self.first_page += left;
        let mut pages = self.pages.drain(..left);
        // Token by token, a page leaves just before another is needed. What a long pass added goes back to the system.
        if left == 1 {
            self.spare = pages.next();
        }
    }

    fn bytes(&self) -> usize {
        self.pages.iter().chain(&self.spare).map(Page::bytes).sum()
    }
}

#[derive(Clone)]
pub struct KvCache {
    /// By layer. Those that share another's stay empty.
    pub layers: Vec<LayerCache>,
    position: usize,
}

impl KvCache {
    pub fn new(spec: &Spec) -> Self {
        Self { layers: spec.layers.iter().copied().map(LayerCache::new).collect(), position: 0 }
    }

    /// The number of tokens seen, and so the position of the next.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Accepts the next `tokens` positions, once every layer has read them.
    pub fn advance(&mut self, tokens: usize) {
        self.position += tokens;
        for layer in self.layers.iter_mut().filter(|layer| layer.spec.kv_source.is_none()) {
            layer.slide(self.position);
        }
    }

    /// The bytes of all pages, used or not.
    pub fn bytes(&self) -> usize {
        self.layers.iter().map(LayerCache::bytes).sum()
    }
}
