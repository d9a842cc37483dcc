//! The places in a grammar that an output can be at, and the bytes and tokens that lead from one to another.

use std::sync::{Arc, PoisonError};

use hashbrown::HashMap;

use crate::grammar::{Grammar, Progress, Shape};
use crate::lexeme::{Length, NEVER, UNSURE};
use crate::search::Bounds;
use crate::vocabulary::{Hit, ROOT, Trie, Vocabulary, Walk};

/// How often a value can lie inside others of its own kind.
const MAX_RECURSION: usize = 3;
/// A walk that finds fewer tokens is quicker to repeat than to keep.
const LEAST_KEPT: usize = 64;
const MAX_WALK_BYTES: usize = 256 << 20;

pub type Place = u32;
pub const DONE: Place = 0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum After {
    Bracket,
    Comma,
    /// The one that opens a key.
    Quote,
    Member,
}

/// One space may stand between any two of JSON's tokens. `spaced` says that it has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Spot {
    Done,
    Lexeme { lexeme: u32, state: u32, count: u32 },
    Before { value: u32, needs_colon: bool, spaced: bool },
    Group { group: u32, after: After, at: Progress, spaced: bool },
}

#[derive(Clone, Copy)]
struct Move {
    first: u8,
    last: u8,
    next: Place,
}

/// A spot, and where the output goes on when that lexeme, value or group ends.
struct Node {
    spot: Spot,
    then: Place,
    /// The fewest bytes to `then`.
    length: Length,
    moves: Option<Arc<[Move]>>,
}

/// Tokens that lead to the same place.
pub enum Tokens {
    AtNode(u32),
    Group(Arc<Walk>, usize),
}

pub struct Places {
    pub grammar: Arc<Grammar>,
    pub vocabulary: Arc<Vocabulary>,
    /// By place.
    pub bounds: Vec<Bounds>,
    /// The tokens that have been looked at.
    pub steps: usize,
    /// Searches give up beyond it.
    pub most_places: usize,
    nodes: Vec<Node>,
    numbers: HashMap<(Spot, Place), Place>,
    /// By lexeme and state.
    walks: HashMap<(u32, u32), Arc<Walk>>,
    walk_bytes: usize,
    move_bytes: usize,
}

impl Places {
    pub fn new(grammar: Grammar, vocabulary: Arc<Vocabulary>) -> Self {
        let nodes = vec![Node { spot: Spot::Done, then: DONE, length: 0, moves: None }];
        let (bounds, (steps, numbers, walks, walk_bytes, move_bytes)) = (vec![Bounds::AT_END], Default::default());
        Self {
            grammar: grammar.into(),
            vocabulary,
            bounds,
            steps,
            most_places: 0,
            nodes,
            numbers,
            walks,
            walk_bytes,
            move_bytes,
        }
    }

    pub fn start_of_lexeme(&mut self, lexeme: u32) -> Option<Place> {
        self.in_lexeme(lexeme, self.grammar.lexemes[lexeme as usize].dfa.start, 0, DONE)
    }

    pub fn start_of_value(&mut self, value: u32, may_lead: bool) -> Option<Place> {
        self.place(Spot::Before { value, needs_colon: false, spaced: !may_lead }, DONE)
    }

    /// None if no bytes lead from it to the end.
    fn place(&mut self, spot: Spot, then: Place) -> Option<Place> {
        if let Some(&place) = self.numbers.get(&(spot, then)) {
            return Some(place);
        }
        let (length, place) = (Some(self.length(spot)).filter(|&length| length != NEVER)?, self.nodes.len() as Place);
        self.nodes.push(Node { spot, then, length, moves: None });
        self.numbers.insert((spot, then), place);
        self.bounds.push(Bounds::new(self.tokens_to_then(place), &self.bounds[then as usize]));
        Some(place)
    }

    fn in_lexeme(&mut self, lexeme: u32, state: u32, count: u32, then: Place) -> Option<Place> {
        let own = &self.grammar.lexemes[lexeme as usize];
        match own.dfa.edges(state).is_empty() {
            true => (own.rest(state, count) == 0).then_some(then),
            false => self.place(Spot::Lexeme { lexeme, state, count: own.settled(count) }, then),
        }
    }

    fn length(&self, spot: Spot) -> Length {
        let grammar = &self.grammar;
        match spot {
            Spot::Done => 0,
            Spot::Lexeme { lexeme, state, count } => grammar.lexemes[lexeme as usize].rest(state, count),
            Spot::Before { value, needs_colon, .. } => {
                grammar.choices[value as usize].shortest.saturating_add(grammar.sign * Length::from(needs_colon))
            }
            Spot::Group { group, after: After::Member, at, .. } => grammar.rest(&grammar.groups[group as usize], at, 0),
            Spot::Group { group, after, at, .. } => {
                let length =
                    grammar.rest_without_comma(&grammar.groups[group as usize], at, (after != After::Bracket).into());
                if after == After::Quote && length != NEVER { length - 1 } else { length }
            }
        }
    }

    /// So many are sure to be enough.
    pub fn tokens_to_then(&self, place: Place) -> u32 {
        let length = self.nodes[place as usize].length;
        if length < UNSURE { u32::try_from(length).unwrap_or(u32::MAX) } else { u32::MAX }
    }

    pub fn then(&self, place: Place) -> Place {
        self.nodes[place as usize].then
    }

    /// The end of the innermost member that the place lies in. Every way to the end passes it.
    pub fn gate(&self, place: Place) -> Place {
        let then = self.then(place);
        if matches!(self.nodes[then as usize].spot, Spot::Before { .. }) { self.then(then) } else { then }
    }

    /// Whether its lexeme could end here, as a number can.
    pub fn may_end(&self, place: Place) -> bool {
        self.nodes[place as usize].length == 0
    }

    pub fn is_goal(&self, place: Place) -> bool {
        self.may_end(place) && self.then(place) == DONE
    }

    /// Of any place but one in a lexeme.
    fn moves(&mut self, place: Place) -> Arc<[Move]> {
        let Node { spot, then, ref moves, .. } = self.nodes[place as usize];
        if let Some(moves) = moves {
            return moves.clone();
        }
        let (grammar, mut moves) = (self.grammar.clone(), Vec::new());
        let mut signs = Vec::new();
        match spot {
            Spot::Done | Spot::Lexeme { .. } => {}
            Spot::Before { value, needs_colon, spaced } => {
                signs.extend((!spaced).then_some((b' ', Spot::Before { value, needs_colon, spaced: true })));
                match needs_colon {
                    true => signs.push((b':', Spot::Before { value, needs_colon: false, spaced: false })),
                    false => self.enter(value, false, then, &mut moves),
                }
            }
            Spot::Group { group, after, at, spaced } => {
                let (own, to) =
                    (&grammar.groups[group as usize], |after, at, spaced| Spot::Group { group, after, at, spaced });
                signs.extend((!spaced).then_some((b' ', to(after, at, true))));
                if matches!(after, After::Bracket | After::Member) && own.may_close(at) {
                    moves.push(Move { first: own.brackets()[1], last: own.brackets()[1], next: then });
                }
                match after {
                    After::Member => signs.push((b',', to(After::Comma, at, false))),
                    After::Bracket | After::Comma if own.is_object => signs.push((b'"', to(After::Quote, at, true))),
                    _ => {
                        for (member, at) in own.next(at) {
                            let Some(then) = self.place(to(After::Member, at, false), then) else { continue };
                            let before = Spot::Before { value: member.value, needs_colon: true, spaced: false };
                            match member.key.map(|key| (key, self.place(before, then))) {
                                Some((key, Some(then))) => self.enter(key, true, then, &mut moves),
                                Some((_, None)) => {}
                                None => self.enter(member.value, false, then, &mut moves),
                            }
                        }
                    }
                }
            }
        }
        for (byte, spot) in signs {
            moves.extend(self.place(spot, then).map(|next| Move { first: byte, last: byte, next }));
        }
        self.move_bytes += size_of_val(&moves[..]);
        self.nodes[place as usize].moves.insert(moves.into()).clone()
    }

    /// Adds the first moves into a value, or those that follow a key's quote.
    fn enter(&mut self, choice: u32, is_key: bool, then: Place, moves: &mut Vec<Move>) {
        let grammar = self.grammar.clone();
        let shapes = &grammar.choices[choice as usize].shapes;
        for &shape in shapes.iter().filter(|&&shape| grammar.shortest(shape) != NEVER) {
            match shape {
                Shape::Lexeme(lexeme) => {
                    let dfa = &grammar.lexemes[lexeme as usize].dfa;
                    for edge in dfa.edges(if is_key { dfa.edges(dfa.start)[0].next } else { dfa.start }) {
                        let next = self.in_lexeme(lexeme, edge.next, edge.counts.into(), then);
                        moves.extend(next.map(|next| Move { first: edge.first, last: edge.last, next }));
                    }
                }
                Shape::Group(group) => {
                    let own = &grammar.groups[group as usize];
                    let group = own.last_level.filter(|_| self.levels(shapes, then) >= MAX_RECURSION).unwrap_or(group);
                    let spot = Spot::Group { group, after: After::Bracket, at: Progress::default(), spaced: false };
                    let first = own.brackets()[0];
                    moves.extend(self.place(spot, then).map(|next| Move { first, last: first, next }));
                }
            }
        }
    }

    /// How many groups of these shapes are open at `place`.
    fn levels(&self, shapes: &[Shape], place: Place) -> usize {
        let outer = std::iter::successors(Some(place), |&place| (place != DONE).then(|| self.then(place)));
        let is_one = |spot| matches!(spot, Spot::Group { group, .. } if shapes.contains(&Shape::Group(group)));
        outer.filter(|&place| is_one(self.nodes[place as usize].spot)).count()
    }

    /// Moves the sorted `places` on by the bytes. `spare` is left empty.
    pub fn advance(&mut self, places: &mut Vec<Place>, mut bytes: &[u8], spare: &mut Vec<Place>) {
        // Most tokens stay within one string, where the places on the way need no numbers.
        if let [place] = places[..]
            && let Node { spot: Spot::Lexeme { lexeme, mut state, mut count }, then, .. } = self.nodes[place as usize]
        {
            let dfa = &self.grammar.lexemes[lexeme as usize].dfa;
            while let Some(edge) = bytes.first().filter(|_| !dfa.accepts(state)).and_then(|&byte| dfa.edge(state, byte))
            {
                (state, count, bytes) = (edge.next, count + u32::from(edge.counts), &bytes[1..]);
            }
            places.clear();
            places.extend(self.in_lexeme(lexeme, state, count, then));
        }
        for &byte in bytes {
            places.drain(..).for_each(|place| self.step(place, byte, spare));
            spare.sort_unstable();
            spare.dedup();
            std::mem::swap(places, spare);
        }
    }

    /// Adds the places that the byte leads to.
    fn step(&mut self, place: Place, byte: u8, out: &mut Vec<Place>) {
        let Node { spot: Spot::Lexeme { lexeme, state, count }, then, .. } = self.nodes[place as usize] else {
            let moves = self.moves(place);
            return out
                .extend(moves.iter().filter(|each| (each.first..=each.last).contains(&byte)).map(|each| each.next));
        };
        if let Some(&edge) = self.grammar.lexemes[lexeme as usize].dfa.edge(state, byte) {
            out.extend(self.in_lexeme(lexeme, edge.next, count + u32::from(edge.counts), then));
        }
        if self.may_end(place) {
            self.step(then, byte, out);
        }
    }

    /// Adds the places that the tokens below `node` lead to. With `only_best`, it may leave out one that is no nearer to
    /// the end than another, or than `place`.
    pub fn spread(&mut self, trie: &Trie, node: u32, place: Place, only_best: bool, out: &mut Vec<(Place, Tokens)>) {
        if trie.is_leaf(node) {
            return;
        }
        let Node { spot: Spot::Lexeme { lexeme, state, count }, then, .. } = self.nodes[place as usize] else {
            for each in self.moves(place).iter() {
                for child in trie.children(node, each.first, each.last) {
                    out.extend((!trie.ids(child).is_empty()).then_some((each.next, Tokens::AtNode(child))));
                    self.spread(trie, child, each.next, only_best, out);
                }
            }
            return;
        };
        if self.may_end(place) {
            self.spread(trie, node, then, only_best, out);
        }
        let grammar = self.grammar.clone();
        let own = &grammar.lexemes[lexeme as usize];
        let (walk, hits) = self.walk(trie, Hit { node, state, chars: 0 }, lexeme);
        for hit in hits.iter().filter(|hit| !trie.ids(hit.node).is_empty()) {
            let next = self.in_lexeme(lexeme, hit.state, count + hit.chars, then);
            out.extend(next.map(|next| (next, Tokens::AtNode(hit.node))));
        }
        for exit in walk.as_ref().map_or(&hits, |walk| &walk.exits) {
            if own.rest(exit.state, count + exit.chars) == 0 {
                self.spread(trie, exit.node, then, only_best, out);
            }
        }
        let Some(walk) = walk else { return };
        // Once a string is long enough, more characters only use up its room.
        let mut long_enough = (count >= own.least).then_some(state);
        for (index, &((next, chars), _)) in walk.groups.iter().enumerate() {
            if only_best && (long_enough == Some(next) || (next == state && count >= own.least)) {
                continue;
            }
            long_enough = (count + chars >= own.least).then_some(next);
            let next = self.in_lexeme(lexeme, next, count + chars, then);
            out.extend(next.map(|next| (next, Tokens::Group(walk.clone(), index))));
        }
    }

    /// One that is kept, or else the hits.
    fn walk(&mut self, trie: &Trie, from: Hit, lexeme: u32) -> (Option<Arc<Walk>>, Vec<Hit>) {
        let (dfa, mut hits) = (&self.grammar.lexemes[lexeme as usize].dfa, Vec::new());
        if from.node == ROOT && from.state < dfa.plain {
            let mut walks = self.vocabulary.plain_walks.lock().unwrap_or_else(PoisonError::into_inner);
            let walk = walks.entry(from.state).or_insert_with(|| {
                trie.walk(dfa, from, &mut hits);
                Walk::new(trie, dfa, &hits).into()
            });
            return (Some(walk.clone()), Vec::new());
        }
        if let Some(walk) = self.walks.get(&(lexeme, from.state)).filter(|_| from.node == ROOT) {
            return (Some(walk.clone()), hits);
        }
        trie.walk(dfa, from, &mut hits);
        self.steps += hits.len();
        if from.node != ROOT || hits.len() < LEAST_KEPT {
            return (None, hits);
        }
        if self.walk_bytes > MAX_WALK_BYTES {
            (self.walks, self.walk_bytes) = Default::default();
        }
        let walk = Arc::new(Walk::new(trie, dfa, &hits));
        self.walk_bytes += walk.bytes();
        self.walks.insert((lexeme, from.state), walk.clone());
        (Some(walk), Vec::new())
    }

    pub fn bytes(&self) -> usize {
        let lists = size_of_val(&self.nodes[..]) + size_of_val(&self.bounds[..]);
        self.grammar.bytes() + lists + self.numbers.allocation_size() + self.walk_bytes + self.move_bytes
    }
}
