//! The fewest tokens from a place to the end, found only as exactly as a question needs.
//!
//! Each place has bounds. The upper one starts as its shortest end in bytes, which settles most questions. The others
//! go to an A* search over tokens. Every way out of a member passes its gate, at the end of a token or inside one. So
//! the fewest tokens from the gate, or from wherever the tail of a token leads from it, bound all places in the member
//! from below: that is the gate's floor. It keeps the search out of optional values, and a search finds it in turn.
//! What a search learns tightens the bounds of all places that it saw.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashMap;

use crate::places::{DONE, Place, Places};
use crate::vocabulary::ROOT;

pub const FAR: u32 = u32::MAX;
/// The searches for one question give up when they have added so many places, or when there are so many in all. Only
/// choices of like length that nest deeply come near. The bounds still hold, and so does the mask's guarantee.
const MAX_NEW_PLACES: usize = 1 << 20;
const MAX_PLACES: usize = 1 << 23;

#[derive(Clone, Copy)]
pub struct Bounds {
    pub least: u32,
    pub most: u32,
    /// As a gate: a lower bound of its floor, and whether a search could raise that now.
    floor: u32,
    is_floor_open: bool,
}

impl Bounds {
    pub const AT_END: Self = Self { least: 0, most: 0, floor: 0, is_floor_open: false };

    pub fn new(tokens_to_then: u32, then: &Self) -> Self {
        let most = tokens_to_then.saturating_add(then.most);
        Self { least: then.floor, most, floor: then.floor, is_floor_open: true }
    }
}

fn minus(bound: u32, tokens: u32) -> u32 {
    if bound == FAR { FAR } else { bound.saturating_sub(tokens) }
}

#[derive(Default)]
struct Search {
    /// The least and the most tokens of a way through a place, the tokens to it, and the place.
    waiting: BinaryHeap<Reverse<(u32, u32, u32, Place)>>,
    /// The tokens to each place, and the place before it.
    seen: HashMap<Place, (u32, Place)>,
    /// The shortest way so far, and the place from which its rest was known.
    best: (u32, Place),
    /// It ends when it has a way shorter than `enough`, or knows that there is none shorter than `limit`.
    enough: u32,
    limit: u32,
    gate: Option<Place>,
}

impl Search {
    fn bound(&self) -> u32 {
        self.best.0.min(self.limit)
    }
}

impl Places {
    pub fn begin_question(&mut self) {
        self.most_places = MAX_PLACES.min(self.bounds.len() + MAX_NEW_PLACES);
    }

    /// False also where a search gave up.
    pub fn is_within(&mut self, place: Place, tokens: u32) -> bool {
        let is_open = |bounds: Bounds| bounds.least <= tokens && tokens < bounds.most;
        if is_open(self.bounds[place as usize]) {
            // The places of a member share this, and it often settles them all.
            let gate = self.gate(place);
            let Bounds { least, most, .. } = self.bounds[gate as usize];
            if least < most && least <= tokens {
                self.search(gate, 0, tokens + 1);
            }
            self.refresh(self.then(place));
            if is_open(self.refresh(place)) {
                self.search(place, tokens + 1, tokens + 1);
            }
        }
        self.bounds[place as usize].most <= tokens
    }

    /// None where the search gave up.
    pub fn distance(&mut self, place: Place) -> Option<u32> {
        self.search(place, 0, FAR);
        let Bounds { least, most, .. } = self.bounds[place as usize];
        (least >= most).then_some(most)
    }

    /// Takes in what has been learnt of the places that follow.
    fn refresh(&mut self, place: Place) -> Bounds {
        let most = self.tokens_to_then(place).saturating_add(self.bounds[self.then(place) as usize].most);
        let least = self.bounds[self.gate(place) as usize].floor.saturating_add(self.tokens_to_gate(place));
        let own = &mut self.bounds[place as usize];
        (own.least, own.most) = (own.least.max(least), own.most.min(most));
        *own
    }

    /// At least.
    fn tokens_to_gate(&self, place: Place) -> u32 {
        (!self.may_end(place)).into()
    }

    fn meet(&mut self, search: &mut Search, place: Place, tokens: u32, before: Place, at_least: u32) {
        if search.seen.get(&place).is_some_and(|known| known.0 <= tokens) {
            return;
        }
        search.seen.insert(place, (tokens, before));
        let Bounds { least, most, .. } = self.refresh(place);
        let (least, most) = (least.saturating_add(tokens).max(at_least), most.saturating_add(tokens));
        search.best = search.best.min((most, place));
        if least < search.bound() {
            search.waiting.push(Reverse((least, most, tokens, place)));
        }
    }

    fn begin(&mut self, place: Place, enough: u32, limit: u32) -> Search {
        let mut search = Search { best: (FAR, DONE), enough, limit, ..Search::default() };
        self.meet(&mut search, place, 0, place, 0);
        search
    }

    /// A search that needs a floor waits for it on a list, since a long output needs many in a row.
    fn search(&mut self, place: Place, enough: u32, limit: u32) {
        let (vocabulary, mut found) = (self.vocabulary.clone(), Vec::new());
        let mut searches = vec![self.begin(place, enough, limit)];
        while let Some(search) = searches.last_mut() {
            let first = search.waiting.peek().map_or((FAR, FAR, 0, DONE), |first| first.0);
            let (estimate, most, tokens, place) = first;
            if estimate >= search.bound() || search.best.0 < search.enough || self.bounds.len() > self.most_places {
                self.learn(search, estimate.min(search.bound()));
                searches.pop();
                continue;
            }
            // With a floor this high, no way through the place would count. Each search that waits asks for less.
            let (gate, to_gate) = (self.gate(place), tokens + self.tokens_to_gate(place));
            let (enough_floor, of_gate) = (minus(search.bound(), to_gate), &mut self.bounds[gate as usize]);
            if of_gate.is_floor_open && of_gate.floor < enough_floor && to_gate > 0 {
                of_gate.is_floor_open = false;
                let mut inner = Search { gate: Some(gate), ..self.begin(gate, 0, enough_floor) };
                self.spread(&vocabulary.tails, ROOT, gate, true, &mut found);
                found.drain(..).for_each(|(start, _)| self.meet(&mut inner, start, 0, start, 0));
                searches.push(inner);
                continue;
            }
            search.waiting.pop();
            let bounds = self.refresh(place);
            search.best = search.best.min((bounds.most.saturating_add(search.seen[&place].0), place));
            if search.seen[&place].0 < tokens {
                continue;
            }
            if bounds.least.saturating_add(tokens) > estimate {
                search.waiting.push(Reverse((bounds.least.saturating_add(tokens), most, tokens, place)));
            } else if bounds.least < bounds.most {
                self.spread(&vocabulary.tokens, ROOT, place, true, &mut found);
                found.drain(..).for_each(|(next, _)| self.meet(search, next, tokens + 1, place, estimate));
            }
        }
    }

    /// No way from the search's start is shorter than `least`.
    fn learn(&mut self, search: &Search, least: u32) {
        for (&place, &(tokens, _)) in &search.seen {
            let bounds = &mut self.bounds[place as usize];
            bounds.least = bounds.least.max(minus(least, tokens));
        }
        let (length, mut place) = search.best;
        while let Some(&(1.., before)) = search.seen.get(&place).filter(|_| length != FAR) {
            let most = self.bounds[place as usize].most + 1;
            self.bounds[before as usize].most = self.bounds[before as usize].most.min(most);
            place = before;
        }
        if let Some(gate) = search.gate {
            let bounds = &mut self.bounds[gate as usize];
            (bounds.floor, bounds.is_floor_open) = (bounds.floor.max(least), least < length);
        }
    }
}
