//! The JSON that a mask writes: lexemes, and arrays and objects of them.

use crate::lexeme::{Length, Lexeme, NEVER, UNSURE};

/// A value whose shortest form is longer is never written.
pub const MAX_SHORTEST: Length = 1 << 18;
pub const NO_MOST: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shape {
    Lexeme(u32),
    Group(u32),
}

/// A value: one of several shapes.
#[derive(Clone)]
pub struct Choice {
    pub shapes: Vec<Shape>,
    pub shortest: Length,
}

/// An item or a property. Both fields are choices, and a key's are all strings.
#[derive(Clone, Copy)]
pub struct Member {
    pub key: Option<u32>,
    pub value: u32,
}

/// An array or an object: its slots in order, and then any number of other members.
#[derive(Clone, Default)]
pub struct Group {
    pub is_object: bool,
    /// Each with whether it is required. An array's all are, as far as they can be written.
    pub slots: Vec<(Member, bool)>,
    /// Each with a bit that can be used once. They serve until there are `least` members, or for good without `rest`.
    pub distinct: Vec<(u64, Member)>,
    pub rest: Vec<Member>,
    pub least: u32,
    pub most: u32,
    /// From each slot on: how many are required, and their length.
    pub owed: Vec<(u32, Length)>,
    pub shortest: Length,
    /// If it can hold itself, a copy that can't.
    pub last_level: Option<u32>,
}

/// How far a group has come.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Progress {
    slot: u32,
    count: u32,
    used: u64,
}

impl Group {
    pub fn brackets(&self) -> [u8; 2] {
        *if self.is_object { b"{}" } else { b"[]" }
    }

    pub fn members(&self) -> impl Iterator<Item = Member> {
        let (slots, distinct) = (self.slots.iter().map(|slot| slot.0), self.distinct.iter().map(|each| each.1));
        slots.chain(distinct).chain(self.rest.iter().copied())
    }

    pub fn may_close(&self, at: Progress) -> bool {
        self.owed[at.slot as usize].0 == 0 && at.count >= self.least
    }

    /// The members beyond the slots that may come next, each with its bit.
    fn others(&self, at: Progress) -> impl Iterator<Item = (u64, Member)> {
        let is_distinct = !self.distinct.is_empty() && (self.rest.is_empty() || at.count < self.least);
        let (distinct, rest) = if is_distinct { (&self.distinct[..], &[][..]) } else { (&[][..], &self.rest[..]) };
        let unused = distinct.iter().copied().filter(move |each| each.0 & at.used == 0);
        unused.chain(rest.iter().map(|&member| (0, member)))
    }

    /// The members that may come next, each with the progress after it.
    pub fn next(&self, at: Progress) -> Vec<(Member, Progress)> {
        let after = |slot: usize, bit: u64| {
            let count = if self.most == NO_MOST { self.least.min(at.count + 1) } else { at.count + 1 };
            let used = if !self.rest.is_empty() && count >= self.least { 0 } else { at.used | bit };
            Progress { slot: slot as u32, count, used }
        };
        let mut next = Vec::new();
        for (slot, &(member, is_required)) in self.slots.iter().enumerate().skip(at.slot as usize) {
            next.push((member, after(slot + 1, 0)));
            if is_required {
                return next;
            }
        }
        next.extend(self.others(at).map(|(bit, member)| (member, after(self.slots.len(), bit))));
        next
    }
}

#[derive(Default)]
pub struct Grammar {
    pub lexemes: Vec<Lexeme>,
    /// The first is the whole output.
    pub choices: Vec<Choice>,
    pub groups: Vec<Group>,
    /// That of a bracket, a comma or a colon.
    pub sign: Length,
}

impl Grammar {
    /// With its comma.
    pub fn length(&self, member: Member) -> Length {
        let with_sign = |choice: u32| self.choices[choice as usize].shortest.saturating_add(self.sign);
        member.key.map_or(0, with_sign).saturating_add(with_sign(member.value))
    }

    /// The shortest end of a group, with a comma before each member, of which there are `at_least` so many.
    pub fn rest(&self, group: &Group, at: Progress, at_least: u32) -> Length {
        let (required, mut length) = group.owed[at.slot as usize];
        let needed = group.least.saturating_sub(at.count).max(at_least).max(required);
        if at.count.saturating_add(needed) > group.most {
            return NEVER;
        }
        if let extra @ 1.. = (needed - required) as usize {
            let optional = group.slots[at.slot as usize..].iter().filter(|slot| !slot.1);
            let mut once: Vec<_> = optional.map(|slot| self.length(slot.0)).collect();
            // The last is of those that have no bit, and so can be repeated.
            let mut by_bit = [NEVER; 65];
            for (bit, member) in group.others(at) {
                let shortest = &mut by_bit[bit.trailing_zeros() as usize];
                *shortest = self.length(member).min(*shortest);
            }
            once.extend(&by_bit[..64]);
            once.retain(|&length| length < by_bit[64]);
            once.sort_unstable();
            once.truncate(extra);
            let repeated = by_bit[64].saturating_mul((extra - once.len()) as u64);
            length = once.into_iter().fold(length.saturating_add(repeated), Length::saturating_add);
        }
        length.saturating_add(self.sign)
    }

    /// The shortest end of a group, where no comma is due before the next member.
    pub fn rest_without_comma(&self, group: &Group, at: Progress, at_least: u32) -> Length {
        match self.rest(group, at, at_least) {
            length if length == NEVER || length == self.sign => length,
            length => length - self.sign,
        }
    }

    pub fn shortest(&self, shape: Shape) -> Length {
        match shape {
            Shape::Lexeme(lexeme) => self.lexemes[lexeme as usize].shortest(),
            Shape::Group(group) => self.groups[group as usize].shortest,
        }
    }

    /// One round of finding each value's shortest form. Returns whether any became shorter.
    pub fn shorten(&mut self) -> bool {
        let mut has_changed = false;
        for choice in (0..self.choices.len()).rev() {
            for index in 0..self.choices[choice].shapes.len() {
                let shape = self.choices[choice].shapes[index];
                if let Shape::Group(group) = shape {
                    self.measure(group as usize);
                }
                if self.shortest(shape) < self.choices[choice].shortest {
                    (self.choices[choice].shortest, has_changed) = (self.shortest(shape), true);
                }
            }
        }
        has_changed
    }

    fn measure(&mut self, group: usize) {
        let mut owed = vec![(0, 0); self.groups[group].slots.len() + 1];
        for (slot, &(member, is_required)) in self.groups[group].slots.iter().enumerate().rev() {
            let (count, length) = owed[slot + 1];
            owed[slot] =
                if is_required { (count + 1, self.length(member).saturating_add(length)) } else { (count, length) };
        }
        self.groups[group].owed = owed;
        let length = self.rest_without_comma(&self.groups[group], Progress::default(), 0).saturating_add(self.sign);
        self.groups[group].shortest = if length % UNSURE > MAX_SHORTEST { NEVER } else { length };
    }

    /// Ends each array before its first slot that can't be written, if it may end there. Returns whether any changed.
    pub fn cut_tuples(&mut self) -> bool {
        let mut has_changed = false;
        for group in self.groups.iter_mut().filter(|group| !group.is_object) {
            let never = group.slots.iter().position(|slot| self.choices[slot.0.value as usize].shortest == NEVER);
            if let Some(end) = never.filter(|&end| end >= group.least as usize) {
                group.slots.truncate(end);
                (group.rest, has_changed) = (Vec::new(), true);
            }
        }
        has_changed
    }

    /// Drops the limits that can't bind, so that no state keeps a count for them.
    pub fn drop_idle_limits(&mut self) {
        for group in &mut self.groups {
            if group.least <= group.owed[0].0 {
                group.least = 0;
            }
            if group.rest.is_empty() && group.members().count() <= group.most as usize {
                group.most = NO_MOST;
            }
        }
    }

    /// By group: whether it leads into a cycle. The others are peeled off from below.
    fn endless(&self) -> Vec<bool> {
        let (mut holders, mut held) = (vec![Vec::new(); self.groups.len()], vec![0; self.groups.len()]);
        for (holder, group) in self.groups.iter().enumerate() {
            for shape in group.members().flat_map(|member| &self.choices[member.value as usize].shapes) {
                if let &Shape::Group(inner) = shape {
                    holders[inner as usize].push(holder);
                    held[holder] += 1;
                }
            }
        }
        let mut waiting: Vec<_> = (0..held.len()).filter(|&group| held[group] == 0).collect();
        while let Some(group) = waiting.pop() {
            for &holder in &holders[group] {
                held[holder] -= 1;
                waiting.extend((held[holder] == 0).then_some(holder));
            }
        }
        held.into_iter().map(|count| count > 0).collect()
    }

    /// Gives each endless group its last level, which holds only shorter ones. So its shortest form is the same.
    pub fn add_last_levels(&mut self) {
        let endless: Vec<_> = self.endless().into_iter().enumerate().filter(|each| each.1).map(|each| each.0).collect();
        for (&group, copy) in endless.iter().zip(self.groups.len() as u32..) {
            self.groups[group].last_level = Some(copy);
        }
        for group in endless {
            let mut copy = Group { last_level: None, ..self.groups[group].clone() };
            let (slots, distinct) = (copy.slots.iter_mut().map(|each| &mut each.0), copy.distinct.iter_mut());
            for member in slots.chain(distinct.map(|each| &mut each.1)).chain(&mut copy.rest) {
                let own = &self.choices[member.value as usize].shapes;
                let kept = |&shape: &Shape| match shape {
                    Shape::Group(inner) => match self.groups[inner as usize].last_level {
                        Some(last) => (self.shortest(shape) < copy.shortest).then_some((Shape::Group(last), shape)),
                        None => Some((shape, shape)),
                    },
                    Shape::Lexeme(_) => Some((shape, shape)),
                };
                let (shapes, originals): (Vec<_>, Vec<_>) = own.iter().filter_map(kept).unzip();
                if shapes != *own {
                    let shortest = originals.into_iter().map(|shape| self.shortest(shape)).min().unwrap_or(NEVER);
                    member.value = self.choices.len() as u32;
                    self.choices.push(Choice { shapes, shortest });
                }
            }
            self.groups.push(copy);
            self.measure(self.groups.len() - 1);
        }
    }

    pub fn bytes(&self) -> usize {
        let members: usize = self.groups.iter().map(|group| group.members().count()).sum();
        self.lexemes.iter().map(Lexeme::bytes).sum::<usize>()
            + size_of_val(&self.choices[..])
            + size_of_val(&self.groups[..])
            + members * size_of::<(Member, bool, u32, Length)>()
    }
}
