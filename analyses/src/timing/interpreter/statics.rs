//! What the library's own data holds before a policy function runs.

use std::collections::BTreeSet;

use lifter::elf::Name;
use lifter::recovery::Pointee;
use lifter::{Address, Library};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Interpreter;
use crate::timing::calls::Callable;
use crate::timing::domain::contents::{Inherited, Segment};
use crate::timing::domain::memory::Extent;
use crate::timing::domain::number::Number;
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::pointers::{Certainty, Offsets, Place, Provenance};
use crate::timing::domain::word::Word;
use crate::timing::facts::{Region, Space, UNBOUNDED};

const MOST_ENTRIES: i64 = 4096;
const MOST_POINTERS: i64 = 256;
const LONGEST_EXACT_COPY: i64 = 1024;
const MOST_TABLES: usize = 8;

/// What is the same for all policy functions.
pub struct Statics {
    /// Data below this address is constant.
    pub variables_from: i64,
    /// The library names `/dev/urandom` or `/dev/random`, so what it reads from a file may be random.
    pub names_random_device: bool,
    /// The functions that a pointer may lead to.
    pub taken: BTreeSet<Address>,
}

impl Statics {
    pub fn new(library: &Library) -> Self {
        let image = &library.image;
        let writable = image.segments.iter().filter(|segment| segment.writable);
        let variables = writable.map(|segment| {
            if image.relro.contains(&segment.address) { image.relro.end.min(segment.end()) } else { segment.address }
        });
        let has = |text: &[u8]| image.data.windows(text.len()).any(|bytes| bytes[0] == text[0] && bytes == text);
        let in_data = image
            .relocations
            .values()
            .filter(|relocation| !relocation.is_slot)
            .filter_map(|relocation| relocation.target);
        let in_code =
            library.functions.keys().flat_map(|&function| library.call_graph().taken_by(function).iter().copied());
        let is_taken = |target: &Address| library.entries.contains(target) && !image.initialisers.contains(target);
        Self {
            variables_from: variables.min().map_or(UNBOUNDED, |start| start as i64),
            names_random_device: has(b"/dev/ura") || has(b"/dev/ran"), // code may build the name in words
            taken: in_data.chain(in_code).filter(is_taken).collect(),
        }
    }
}

#[derive(Default)]
pub struct Cache {
    constants: FxHashMap<(Offsets, u8), Word>,
    imports: FxHashMap<Name, ObjectId>,
    /// Bytes whose relocated pointers have escaped.
    lost: FxHashSet<(i64, i64)>,
    lost_functions: BTreeSet<Address>,
}

impl Interpreter<'_> {
    pub fn is_constant(&self, start: i64, end: i64) -> bool {
        let image = &self.subject.library.image;
        let is_slot =
            || end - start <= 8 && image.relocations.get(&(start as u64)).is_some_and(|relocation| relocation.is_slot);
        start >= 0 && (image.is_read_only(start as u64, (end - start) as u64) || is_slot())
    }

    /// For offsets at which the data cannot change.
    pub fn read_constant(&mut self, starts: Offsets, size: u8) -> Word {
        if let Some(known) = self.statics.constants.get(&(starts, size)) {
            return *known;
        }
        let image = &self.subject.library.image;
        let is_relocated = image
            .relocations
            .range((starts.low - 7).max(0) as u64..(starts.high + size as i64) as u64)
            .next()
            .is_some();
        let word = if starts.count() > if is_relocated { MOST_POINTERS } else { MOST_ENTRIES } {
            self.lose_relocated(starts.low, starts.high + size as i64);
            Word {
                provenance: if is_relocated && size == 8 { Provenance::ESCAPED } else { Provenance::NONE },
                ..Word::any(8 * size as u32)
            }
        } else {
            self.steps += starts.count() as u64;
            // An index with no known end may run on to the GOT, which is no part of any table.
            let is_in_table = |&at: &i64| {
                let mut slots = image.relocations.range((at - 7).max(0) as u64..(at + size as i64) as u64);
                starts.stride == 0 || !is_relocated || !slots.any(|(_, entry)| entry.is_slot)
            };
            let entries: Vec<Word> =
                starts.iter().filter(is_in_table).map(|at| self.entry_at(at as u64, size, is_relocated)).collect();
            entries
                .into_iter()
                .reduce(|all, entry| self.domain.join(&all, &entry))
                .unwrap_or(Word::any(8 * size as u32))
        };
        self.statics.constants.insert((starts, size), word);
        word
    }

    fn entry_at(&mut self, address: Address, size: u8, may_be_relocated: bool) -> Word {
        let image = &self.subject.library.image;
        match may_be_relocated
            .then(|| image.relocations.range(address.saturating_sub(7)..address + size as u64).next())
            .flatten()
        {
            Some((&place, _)) if place == address && size == 8 => self.pointer_at(address),
            Some(_) => {
                self.lose_relocated(address as i64, address as i64 + size as i64);
                Word::any(8 * size as u32)
            }
            None => Word::constant(
                image.read(address, size as u64).iter().rev().fold(0, |value, &byte| value << 8 | byte as u64),
            ),
        }
    }

    /// What the loader's pointers among these bytes lead to escapes.
    pub(super) fn lose_relocated(&mut self, start: i64, end: i64) {
        let relocations = &self.subject.library.image.relocations;
        let mut cells = relocations.range((start - 7).max(0) as u64..end.max(0) as u64).peekable();
        if cells.peek().is_some() && self.statics.lost.insert((start, end)) {
            for target in cells.filter(|cell| !cell.1.is_slot).filter_map(|cell| cell.1.target) {
                self.domain.escape_from(ObjectId::DATA, target as i64);
            }
        }
    }

    /// A constant cannot be written, but it may hold the address of a variable.
    pub(super) fn follow_escaped_constants(&mut self) {
        let starts = &self.subject.library.points_to().starts;
        while let Some(start) = self.domain.escaped_constants.pop_first() {
            self.statics.lost_functions.extend(self.subject.statics.taken.get(&(start as u64)));
            let next = starts.get(starts.partition_point(|&other| other as i64 <= start));
            self.lose_relocated(start, next.map_or(UNBOUNDED, |&next| next as i64));
        }
    }

    /// The functions that a lost pointer may lead to.
    pub fn lost_functions(&mut self) -> BTreeSet<Address> {
        self.follow_escaped_constants();
        self.statics.lost_functions.clone()
    }

    /// Whatever the loader, the library or the application may have put in a word of the library's data.
    fn pointer_at(&mut self, cell: Address) -> Word {
        let pointees = self.subject.library.points_to().contents(cell);
        let words: Vec<Word> = pointees.iter().map(|pointee| self.pointee(cell, pointee)).collect();
        words.into_iter().reduce(|all, word| self.domain.join(&all, &word)).unwrap_or(Word::any(64))
    }

    fn pointee(&mut self, cell: Address, pointee: &Pointee) -> Word {
        match pointee {
            Pointee::Address(address) if self.may_be_element(cell, *address) => {
                let bytes = self.subject.library.points_to().rest_of_object(*address);
                let start = self.domain.library_address(*address).provenance;
                let provenance = start.moved_by(&Offsets::new(0, (bytes.end - bytes.start) as i64 - 1, 1));
                Word { provenance, ..Word::any(64) }
            }
            Pointee::Address(address) => self.domain.library_address(*address),
            Pointee::Import(name) => self.import_pointer(name),
            // The loader's word for a thread-local variable is an offset.
            Pointee::Foreign if self.is_constant(cell as i64, cell as i64 + 8) => Word::any(64),
            Pointee::Foreign => {
                let child = self.domain.child(ObjectId::DATA, Some(cell as i64));
                self.domain.perhaps_pointer_to(child)
            }
        }
    }

    /// Whether a variable may point to any element from there on.
    fn may_be_element(&self, cell: Address, address: Address) -> bool {
        let library = self.subject.library;
        library.points_to().is_indexed(address)
            && !self.is_constant(cell as i64, cell as i64 + 8)
            && !library.functions.contains_key(&address)
    }

    /// Where the pointers lead that thread-local variables start with.
    pub fn initial_thread_pointers(&mut self) -> Provenance {
        let image = &self.subject.library.image;
        image.relocations.range(image.tls_image.clone()).fold(Provenance::NONE, |all, (&cell, _)| {
            let pointer = self.pointer_at(cell);
            self.domain.unite(&all, &pointer.provenance)
        })
    }

    pub fn import_pointer(&mut self, name: &Name) -> Word {
        let new = || self.domain.add_given_object(Region::named(Space::Unknown, name));
        let object = *self.statics.imports.entry(name.clone()).or_insert_with(new);
        self.callables.insert(object, Callable::Import(name.clone()));
        self.domain.pointer_to(object)
    }

    /// A variable that this policy function has not surely written.
    pub fn read_variable(&mut self, starts: Offsets, size: u8, wants_pointer: bool) -> Word {
        let (points_to, any) = (self.subject.library.points_to(), Word::any(8 * size as u32));
        let all = Extent { object: ObjectId::DATA, start: starts.low, end: starts.high + size as i64 };
        match starts.exact().filter(|&at| at >= 0) {
            Some(at) if self.is_constant(at, at + size as i64) || !points_to.may_change(at as u64, size as u64) => {
                self.read_constant(starts, size)
            }
            _ if !wants_pointer => {
                self.lose_pointers_left_in(all);
                any
            }
            Some(at) => {
                self.note_tables(at as u64);
                let pointer = self.pointer_at(at as u64);
                Word { provenance: self.domain.join(&pointer, &Word::constant(0)).provenance, ..any }
            }
            None => {
                let child = self.domain.child(ObjectId::DATA, None);
                let (own, foreign) = (self.column_of_table(starts), self.domain.perhaps_pointer_to(child).provenance);
                let provenance = self.domain.unite(&foreign, &own);
                Word { provenance: self.domain.unite(&provenance, &Provenance::ESCAPED), ..any }
            }
        }
    }

    /// Where the loader's pointers at these offsets lead, as in `algorithms[i].update`. With too many, they escape.
    fn column_of_table(&mut self, starts: Offsets) -> Provenance {
        let relocations = &self.subject.library.image.relocations;
        let cells = relocations.range((starts.low - 7).max(0) as u64..(starts.high + 8).max(0) as u64);
        let is_read = |cell: i64| starts.between(cell, cell).is_some();
        let cells = cells.filter(|(cell, relocation)| !relocation.is_slot && is_read(**cell as i64));
        let targets: Vec<Address> = cells.filter_map(|cell| cell.1.target).take(MOST_POINTERS as usize + 1).collect();
        if !starts.stride.is_multiple_of(8) || starts.low % 8 != 0 || targets.len() > MOST_POINTERS as usize {
            self.lose_relocated(starts.low, starts.high + 8);
            return Provenance::NONE;
        }
        let place = |&target: &Address| Place { object: ObjectId::DATA, offsets: Offsets::exactly(target as i64) };
        self.domain.provenance_of(targets.iter().map(place).collect(), false, Certainty::Either)
    }

    /// A library that picks a table of functions at start-up calls `init` and `update` from the same table, and their
    /// state need not have the same layout in another.
    fn note_tables(&mut self, cell: Address) {
        let library = self.subject.library;
        let holds_functions = |table: Address| {
            library
                .image
                .relocations
                .range(table..table + 32)
                .any(|(_, entry)| entry.target.is_some_and(|target| library.functions.contains_key(&target)))
        };
        let choice = |pointee: &Pointee| match *pointee {
            Pointee::Address(table) if holds_functions(table) => Some(Some(table)),
            Pointee::Foreign => Some(None),
            _ => None,
        };
        let tables: Option<Vec<Option<Address>>> = library.points_to().contents(cell).iter().map(choice).collect();
        if let Some(mut tables) = tables.filter(|tables| (2..=MOST_TABLES).contains(&tables.iter().flatten().count())) {
            // Each call through one of the library's tables allows for what may stand in for it.
            tables.retain(|table| table.is_some() || library.points_to().is_set_from_outside(cell));
            self.record.refinement.tables.insert(cell, tables);
        }
    }

    /// What a global pointer holds once a table is chosen for it. None is one of the application's.
    pub fn chosen_table(&mut self, cell: Address, table: Option<Address>) -> Word {
        let pointer = self.pointee(cell, &table.map_or(Pointee::Foreign, Pointee::Address));
        let provenance = pointer.provenance.with(pointer.provenance.certainty.max(Certainty::Nullable));
        Word { provenance, ..Word::any(64) }
    }

    /// Constant data, to be copied.
    pub fn constant_segments(&mut self, start: i64, end: i64) -> Vec<Segment> {
        let exact_end = end.min(start + LONGEST_EXACT_COPY);
        let words = (start..exact_end - 7).step_by(8).map(|at| (at, 8));
        let bytes = (exact_end - (exact_end - start) % 8..exact_end).map(|at| (at, 1));
        let mut segments: Vec<Segment> = words
            .chain(bytes)
            .map(|(at, size)| {
                Segment::elements(at, at + size as i64, size, self.read_constant(Offsets::exactly(at), size))
            })
            .collect();
        if exact_end < end {
            let inherited = Some(Inherited { object: ObjectId::DATA, shift: 0 });
            segments.push(Segment { inherited, ..Segment::bytes(exact_end, end, Number::any(8, false).into()) });
        }
        segments
    }
}
