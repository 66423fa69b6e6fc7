//! The objects that pointers lead to, and which of them have escaped.
//!
//! Memory that the application set up is not known in advance. A pointer that is read from it leads to a *child* of the
//! object that held it, made when it is first needed.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Domain;
use super::contents::{Contents, Inherited, Segment};
use super::linear::{Meaning, Symbol};
use super::number::Number;
use super::pointers::{Certainty, Offsets, Place, PlaceSet, Places, Provenance, SetId};
use super::word::Word;
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::{Region, Space, UNBOUNDED};

/// Children this far from an argument stand for all that lies beyond them too.
const DEEPEST: u8 = 5;
const MOST_PLACES: usize = 96;
const FEW_BLOCKS: usize = 10;
pub const PAGE: u64 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(u32);

impl ObjectId {
    pub const DATA: Self = Self(0);
    pub const THREAD: Self = Self(1);
    /// The memory of the application and of other libraries that we know nothing of. It has always escaped.
    pub const OUTSIDE: Self = Self(2);
    /// Where an element of a null array lies. An access there would crash, so it finds and changes nothing.
    pub const NULL: Self = Self(3);
}

pub struct Object {
    pub region: Region,
    /// If not, it stands for several, and no store surely replaces anything.
    pub is_single: bool,
    /// Its address.
    pub base: Symbol,
    /// Its start.
    pub set: SetId,
    /// What it holds until the library writes to it.
    pub initial: Rc<Contents>,
    /// False for one that only exists if some argument or field is a pointer, until that is used as one.
    pub is_real: bool,
    pub is_written: bool,
    /// All that the application left in it and behind it is secret.
    pub secret: Option<Trail>,
    /// The library has never used it, and only code outside or a lost pointer can have put a secret there.
    pub is_foreign: bool,
    /// Where the fields start that it has been written at an index from.
    pub index_fields: SmallVec<[i64; 2]>,
    /// The lowest offset that has escaped.
    pub escaped_from: Option<i64>,
    /// Its share of `Domain::escapes`.
    escapes: u64,
    /// Pointers that the application left in it may have been taken apart.
    pub children_escaped: bool,
    /// By the offset of the pointer to each, or None for one that was read at an index.
    pub children: Vec<(Option<i64>, ObjectId)>,
    pub parent: Option<(Option<i64>, ObjectId)>,
    depth: u8,
    /// In a trial, the `extent` of what it stands for.
    pub drawn: Option<(Range<i64>, Space)>,
}

impl Object {
    /// The offsets at which an address is not also one in the next object, and where those bytes lie.
    pub fn extent(&self) -> (Range<i64>, Space) {
        let most = if self.region.space == Space::Frame { 0 } else { 1 << 32 };
        self.drawn.clone().unwrap_or((-1 << 32..most, self.region.space))
    }
}

impl Region {
    pub fn named(space: Space, name: &str) -> Self {
        Self { space, name: Arc::from(name), function: 0, site: 0, alignment: 1, residue: 0, size: None }
    }
}

impl Domain {
    pub(super) fn add_fixed_objects(&mut self) {
        for (space, alignment) in [(Space::Data, PAGE), (Space::Thread, 64), (Space::Unknown, 1)] {
            let object = self.add_given_object(Region { alignment, ..Region::named(space, "") });
            self[object].is_real = true;
        }
        let null = self.add_object(Region::named(Space::Unknown, ""));
        (self[null].is_real, self[null].is_single) = (false, false);
        self[ObjectId::OUTSIDE].is_single = false;
        self[ObjectId::OUTSIDE].escaped_from = Some(-UNBOUNDED);
    }

    /// One that starts uninitialised.
    pub fn add_object(&mut self, region: Region) -> ObjectId {
        let object = ObjectId(self.objects.len() as u32);
        let places = Places::from_elem(Place { object, offsets: Offsets::exactly(0) }, 1);
        let set = self.sets.intern(PlaceSet { places, escaped: false });
        self.objects.push(Object {
            region,
            is_single: true,
            base: Symbol::default(),
            set,
            initial: Rc::default(),
            is_real: true,
            is_written: false,
            secret: None,
            is_foreign: false,
            index_fields: SmallVec::new(),
            escaped_from: None,
            escapes: 0,
            children_escaped: false,
            children: vec![],
            parent: None,
            depth: 0,
            drawn: None,
        });
        self.renew(object);
        object
    }

    /// The object is allocated again, perhaps elsewhere.
    pub fn renew(&mut self, object: ObjectId) {
        let provenance =
            Provenance { certainty: Certainty::Pointer, set: self[object].set, moved: Offsets::exactly(0) };
        self[object].base =
            self.symbols.fresh(Meaning { range: (0, u64::MAX as i128), provenance, ..Meaning::default() });
    }

    /// One that holds whatever the application put there.
    pub fn add_given_object(&mut self, region: Region) -> ObjectId {
        let object = self.add_object(region);
        self[object].is_real = false;
        self.fill_initially(object, Word::any(8));
        object
    }

    fn fill_initially(&mut self, object: ObjectId, byte: Word) {
        let all =
            Segment { inherited: Some(Inherited { object, shift: 0 }), ..Segment::bytes(-UNBOUNDED, UNBOUNDED, byte) };
        self[object].initial = Rc::new(Contents::from(vec![all]));
    }

    /// Makes what the application left in the object secret, and all that it leads to.
    pub fn make_secret(&mut self, object: ObjectId, trail: Trail) {
        if self[object].secret.is_none() {
            self[object].secret = Some(trail);
            self.fill_initially(object, Word::secret(8, trail));
            for (_, child) in self[object].children.clone() {
                self.make_secret(child, trail);
            }
        }
    }

    /// What the pointer that the application left at `offset` leads to.
    pub fn child(&mut self, parent: ObjectId, offset: Option<i64>) -> ObjectId {
        if self[parent].depth == DEEPEST || parent == ObjectId::OUTSIDE {
            return parent;
        }
        if let Some(&(_, child)) = self[parent].children.iter().find(|known| known.0 == offset) {
            return child;
        }
        let holder = &self[parent].region;
        let holder =
            if holder.name.is_empty() { format!("{:?}", holder.space).to_lowercase() } else { holder.name.to_string() };
        let span = offset.map_or(":".to_owned(), |offset| format!("{offset}:{}", offset + 8));
        let child = self.add_given_object(Region::named(Space::Argument, &format!("*{holder}[{span}]")));
        let depth = self[parent].depth + 1;
        self[child].is_single = self[parent].is_single && offset.is_some() && depth < DEEPEST;
        (self[child].depth, self[child].parent) = (depth, Some((offset, parent)));
        self[parent].children.push((offset, child));
        if let Some(trail) = self[parent].secret {
            self.make_secret(child, trail);
        }
        child
    }

    /// Other objects that may be the same memory: `*table[:]` may be `*table[8:16]`, and so may their children.
    fn twins(&self, object: ObjectId) -> Vec<ObjectId> {
        let Some((offset, parent)) = self[object].parent else { return vec![] };
        let may_be_same = |known: &&(Option<i64>, ObjectId)| offset.is_none() || known.0.is_none() || known.0 == offset;
        let holders = self.twins(parent).into_iter().chain([parent]);
        let children = holders.flat_map(|holder| self[holder].children.iter().filter(may_be_same));
        children.map(|known| known.1).filter(|&other| other != object).collect()
    }

    pub fn has_twins(&self, object: ObjectId) -> bool {
        !self.twins(object).is_empty()
    }

    pub fn may_be_same(&self, one: ObjectId, two: ObjectId) -> bool {
        self.twins(one).contains(&two)
    }

    /// The twins that may hold something which the object does not.
    pub fn aliases(&self, object: ObjectId) -> Vec<ObjectId> {
        let mut found = self.twins(object);
        found.retain(|&other| self[other].is_written || self[other].secret.is_some());
        found
    }

    /// A pointer to the start of an object.
    pub fn pointer_to(&mut self, object: ObjectId) -> Word {
        let Region { alignment, residue, .. } = self[object].region;
        let provenance =
            Provenance { certainty: Certainty::Pointer, set: self[object].set, moved: Offsets::exactly(0) };
        let number = Number::from_bits(0, !(alignment - 1) | residue, residue);
        self.named(Word { provenance, ..Word::from(number) })
    }

    /// Any number, which may be a pointer to the start of an object.
    pub fn perhaps_pointer_to(&self, object: ObjectId) -> Word {
        let provenance = Provenance { certainty: Certainty::Either, set: self[object].set, moved: Offsets::exactly(0) };
        Word { provenance, ..Word::any(64) }
    }

    /// Whether a word has been multiplied by an element's size, and so is an index unless pointers have been taken apart.
    pub fn is_scaled(&self, word: &Word) -> bool {
        let is_aligned =
            || self.symbols.terms(word.linear.terms).iter().any(|(symbol, _)| self.symbols[symbol].is_rounded_pointer);
        word.number.maybe & 1 == 0 && word.provenance.is_none() && !self.has_split_pointer && !is_aligned()
    }

    pub fn library_address(&mut self, address: u64) -> Word {
        let mut word = self.pointer_to(ObjectId::DATA);
        word.number = Number::from_bits(0, !(PAGE - 1) | (address % PAGE), address % PAGE);
        word.provenance.moved = Offsets::exactly(address as i64);
        word.linear.constant = address as i64;
        word
    }

    /// Whether it is known to be, or to be made from, a pointer.
    pub fn is_real(&self, provenance: &Provenance) -> bool {
        provenance.is_pointer() || self.sets[provenance.set].places.iter().any(|place| self[place.object].is_real)
    }

    pub fn provenance_of(&mut self, mut places: Places, escaped: bool, certainty: Certainty) -> Provenance {
        places.sort_unstable();
        places.dedup();
        let listed = places.iter().filter(|place| place.object == ObjectId::DATA);
        let keeps_list =
            listed.clone().count() <= MOST_PLACES / 2 && listed.clone().all(|place| place.offsets.stride == 0);
        places.dedup_by(|next, kept| {
            let merges = self.sets.are_alike(next, kept) && !(keeps_list && kept.object == ObjectId::DATA);
            kept.offsets = if merges { kept.offsets.hull(&next.offsets) } else { kept.offsets };
            merges
        });
        self.has_crowded_pointer |=
            places.iter().filter(|place| self[place.object].region.space == Space::Heap).count() > FEW_BLOCKS;
        if places.len() > MOST_PLACES {
            for place in &places {
                self.escape_from(place.object, -UNBOUNDED);
            }
            return Provenance::ESCAPED.with(certainty.max(Certainty::Either));
        }
        match places[..] {
            [place] if !escaped => Provenance { certainty, set: self[place.object].set, moved: place.offsets },
            _ => Provenance {
                certainty,
                set: self.sets.intern(PlaceSet { places, escaped }),
                moved: Offsets::exactly(0),
            },
        }
    }

    pub fn unite(&mut self, one: &Provenance, two: &Provenance) -> Provenance {
        let certainty = one.certainty.max(two.certainty);
        if two.is_none() || (!one.is_none() && self.sets.covers(one, two)) {
            return one.with(certainty);
        }
        if one.is_none() {
            return *two;
        }
        let mut places = self.sets.places(one);
        places.extend(self.sets.places(two));
        self.provenance_of(places, self.sets[one.set].escaped || self.sets[two.set].escaped, certainty)
    }

    /// The analysis stops following a pointer, so its objects join those that any such value may lead to.
    pub fn escape(&mut self, provenance: &Provenance) {
        if !provenance.is_none() {
            for place in self.sets.places(provenance) {
                self.escape_from(
                    place.object,
                    if place.object == ObjectId::DATA { place.offsets.low } else { -UNBOUNDED },
                );
            }
        }
    }

    pub fn escape_in_pieces(&mut self, provenance: &Provenance) {
        if !self.has_split_pointer && self.is_real(provenance) {
            (self.has_split_pointer, self.escapes) = (true, self.escapes + 1);
        }
        let is_between_objects =
            || self.sets[provenance.set].places.iter().filter(|place| self[place.object].is_real).count() > 1;
        if provenance.certainty == Certainty::Distance && !self.has_lost_distance && is_between_objects() {
            self.has_lost_distance = true;
            self.escapes += 1;
        }
        self.escape(provenance);
    }

    pub fn escape_from(&mut self, object: ObjectId, offset: i64) {
        let is_constant = object == ObjectId::DATA && (0..self.sets.variables_from).contains(&offset);
        if object == ObjectId::NULL {
            return;
        }
        if is_constant {
            self.escaped_constants.insert(offset);
        } else if self[object].escaped_from.is_none_or(|known| offset < known) {
            if self[object].escaped_from.is_none() {
                self.escaped.push(object);
            }
            self[object].escaped_from = Some(offset);
            self[object].escapes += 1;
            self.escapes += 1;
        }
    }

    pub fn escape_children(&mut self, object: ObjectId) {
        if !self[object].children_escaped {
            self[object].children_escaped = true;
            self.holders_of_escaped.push(object);
            self.escapes += 1;
        }
    }

    /// Its frame is gone.
    pub fn retire(&mut self, object: ObjectId) {
        if self[object].escaped_from.take().is_some() {
            self.escaped.retain(|&other| other != object);
            self.escapes -= std::mem::take(&mut self[object].escapes);
        }
    }
}

impl std::ops::Index<ObjectId> for Domain {
    type Output = Object;

    fn index(&self, object: ObjectId) -> &Object {
        &self.objects[object.0 as usize]
    }
}

impl std::ops::IndexMut<ObjectId> for Domain {
    fn index_mut(&mut self, object: ObjectId) -> &mut Object {
        &mut self.objects[object.0 as usize]
    }
}
