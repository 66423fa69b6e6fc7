//! Resolves calls through function pointers, library-wide.
//!
//! A pointer-sized cell in the library's data holds what the loader put there and whatever code stores to it. That list
//! is complete only while the cell's address stays in hands we can see. Once an address is exported, passed to a call,
//! or stored anywhere but in such a cell, its object has escaped, and a call through it is a boundary. Objects are
//! taken to run from one address that is taken to the next. One that is never stored may be a field, and escapes with
//! what precedes it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use iced_x86::Register;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Callees;
use super::pointer_uses::{Origin, Pointer, PointerUses};
use crate::elf::{Binding, Image, Name};
use crate::listing::Function;
use crate::solver::{Direction, settle};
use crate::{Address, Library, work};

const MOST_VALUES: usize = 256;
const EXACT_ROUNDS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pointee {
    Address(Address),
    Import(Name),
    /// Any pointer from elsewhere.
    Foreign,
}

type Pointees = BTreeSet<Pointee>;

fn addresses(pointees: &Pointees) -> impl Iterator<Item = Address> + '_ {
    pointees.iter().map_while(|pointee| if let Pointee::Address(address) = pointee { Some(*address) } else { None })
}

/// What the pointers in the library's data may hold. Objects are numbered by how many of `starts` they are at or past.
pub struct PointsTo {
    image: Arc<Image>,
    /// The addresses at which an object may start, sorted.
    pub starts: Vec<Address>,
    /// Objects whose end may be what is handed over, where it looks like the start of the next.
    ending: FxHashSet<usize>,
    escaped: FxHashSet<usize>,
    maybe_fields: FxHashSet<usize>,
    /// Objects into which an address at an unknown distance is stored.
    indexed: FxHashSet<usize>,
    stored: BTreeMap<Address, Pointees>,
    /// The cells that are given a pointer from elsewhere, other than an entry of a constant table.
    set_from_outside: FxHashSet<Address>,
    /// What each IFUNC resolver returns.
    resolved: FxHashMap<Address, Pointees>,
}

impl PointsTo {
    /// Whether anything may write to a variable once the library is loaded.
    pub fn may_change(&self, address: Address, size: u64) -> bool {
        cells(address, size).any(|cell| {
            let object = self.object(cell);
            self.stored.contains_key(&cell) || self.escaped.contains(&object) || self.ending.contains(&object)
        })
    }

    /// Whether code that we cannot see may have the address of the object that holds `address`.
    pub fn has_escaped(&self, address: Address) -> bool {
        self.escaped.contains(&self.object(address))
    }

    /// Whether a variable is exported, or some code names it and stores a pointer from elsewhere there.
    pub fn is_set_from_outside(&self, cell: Address) -> bool {
        self.set_from_outside.contains(&cell)
            || self.image.objects.iter().any(|symbol| cell.wrapping_sub(symbol.address) < symbol.size.max(1))
    }

    /// Whether `contents` may give this address for one further on in its object.
    pub fn is_indexed(&self, address: Address) -> bool {
        self.indexed.contains(&self.object(address))
    }

    /// From an address to the end of its object, with what may be fields of that.
    pub fn rest_of_object(&self, address: Address) -> std::ops::Range<Address> {
        let last = (self.object(address)..).find(|object| !self.maybe_fields.contains(&(object + 1)));
        address..last.map_or(0, |last| self.extent(last).end).max(address.saturating_add(1))
    }

    /// What the word at `cell` may point to. A number that is no pointer is not listed.
    pub fn contents(&self, cell: Address) -> Pointees {
        let relocation = self.image.relocations.get(&cell);
        let mut found = match relocation.map(|entry| (entry.binding, entry.target, &entry.symbol)) {
            None => Pointees::new(),
            Some((Binding::Resolver, Some(resolver), _)) => {
                self.resolved.get(&resolver).cloned().unwrap_or([Pointee::Foreign].into())
            }
            Some((_, Some(target), _)) => [Pointee::Address(target)].into(),
            Some((_, None, symbol)) => [symbol.clone().map_or(Pointee::Foreign, Pointee::Import)].into(),
        };
        if !self.image.is_read_only(cell, 8) && !relocation.is_some_and(|entry| entry.is_slot) {
            found.extend(self.stored.get(&cell).into_iter().flatten().cloned());
            found.extend(self.has_escaped(cell).then_some(Pointee::Foreign));
        }
        found
    }

    fn object(&self, address: Address) -> usize {
        self.starts.partition_point(|&start| start <= address)
    }

    /// The addresses of an object, or none for what lies before the first or after the last.
    fn extent(&self, object: usize) -> std::ops::Range<Address> {
        if (1..self.starts.len()).contains(&object) { self.starts[object - 1]..self.starts[object] } else { 0..0 }
    }
}

fn cells(address: Address, size: u64) -> impl Iterator<Item = Address> {
    (address & !7..address.saturating_add(size)).step_by(8)
}

pub(crate) struct ResolvedPointers {
    pub points_to: PointsTo,
    /// By the address of a call whose target is not named.
    pub by_call: FxHashMap<Address, Callees>,
    /// By the GOT slot of an IFUNC.
    pub by_slot: FxHashMap<Address, Callees>,
    /// Functions with a call that may reach code we have not seen, each with that call.
    pub doubtful: Vec<(Address, Address)>,
    /// Functions whose address is taken only to call them.
    pub inner_entries: BTreeSet<Address>,
}

pub(crate) fn resolve_pointers(library: &Library) -> ResolvedPointers {
    let involved: Vec<Address> = library
        .functions
        .values()
        .filter(|found| handles_pointers(library, found))
        .map(|found| found.address)
        .collect();
    let uses = work::each_function("following pointers", &involved, |address| {
        let unnamed = library.functions[&address].calls().filter(|call| library.named_calls().resolve(call).is_none());
        PointerUses::of(
            &library.body_while_lifting(address),
            &unnamed.map(|call| call.address).collect(),
            library.convention(address).results,
        )
    });
    let uses: BTreeMap<Address, PointerUses> = involved.into_iter().zip(uses).collect();
    let mut solver = Solver::new(library, &uses);
    settle(1, Direction::Forward, [0], |only, pending| pending.extend(solver.round().then_some(only)))
        .expect("widening ends the rounds");
    let mut targets: FxHashMap<Address, Pointees> = FxHashMap::default();
    let mut doubtful = Vec::new();
    for (&function, its) in &uses {
        for &(call, pointer) in &its.calls {
            let values = solver.values(function, pointer);
            if may_reach_unseen_code(library, its, call, pointer, &values) {
                doubtful.push((function, call));
            }
            targets.entry(call).or_default().extend(values.iter().cloned());
        }
    }
    library.image.resolvers.iter().for_each(|&resolver| solver.resolve(resolver));
    let points_to = solver.found;
    let slots =
        library.image.relocations.iter().filter(|(_, entry)| entry.binding == Binding::Resolver && entry.is_slot);
    ResolvedPointers {
        by_call: targets.iter().map(|(&call, values)| (call, as_callees(library, values, None))).collect(),
        by_slot: slots.map(|(&slot, _)| (slot, as_callees(library, &points_to.contents(slot), Some(slot)))).collect(),
        points_to,
        doubtful,
        inner_entries: inner_entries(&library.image, &uses),
    }
}

/// Whether it names anything that could be, hold or be added up to a pointer to a function.
fn handles_pointers(library: &Library, function: &Function) -> bool {
    let calls_register = function.calls().any(|call| call.shape.decoded.op0_register() != Register::None);
    let operands = function.instructions().filter(|instruction| instruction.shape.decoded.is_ip_rel_memory_operand());
    operands.filter_map(|instruction| instruction.reference).any(|target| {
        calls_register
            || library.functions.contains_key(&target)
            || library.image.segment_at(target).is_some_and(|at| at.writable)
    })
}

/// Whether a call's target is computed, or surely an address of ours, so that no caller supplied it.
///
/// Compiled code indexes tables that mix functions with strings, so only in hand-written code does each entry count.
fn may_reach_unseen_code(
    library: &Library,
    uses: &PointerUses,
    call: Address,
    target: Pointer,
    values: &Pointees,
) -> bool {
    let is_unseen = |address: Address| library.image.is_code(address) && !library.functions.contains_key(&address);
    if uses.pointers[target].iter().any(|origin| matches!(origin, Origin::Moved(..))) {
        true
    } else if values.contains(&Pointee::Foreign) && library.unwind.covering(call).is_some() {
        uses.addresses(target).any(is_unseen)
    } else {
        addresses(values).any(is_unseen)
    }
}

fn inner_entries(image: &Image, uses: &BTreeMap<Address, PointerUses>) -> BTreeSet<Address> {
    let mut inner: BTreeSet<Address> = uses.values().flat_map(|its| &its.only_called).copied().collect();
    let taken =
        uses.values().flat_map(|its| its.taken.difference(&its.only_called)).chain(&image.initialisers).copied();
    let relocated = image.relocations.values().filter_map(|relocation| relocation.target);
    taken
        .chain(relocated)
        .chain(image.exports.iter().map(|symbol| symbol.address))
        .for_each(|outer| _ = inner.remove(&outer));
    inner
}

fn as_callees(library: &Library, values: &Pointees, slot: Option<Address>) -> Callees {
    let mut callees = Callees { slot, boundary: values.is_empty(), ..Callees::BOUNDARY };
    for value in values {
        match value {
            Pointee::Address(address) if library.functions.contains_key(address) => callees.functions.push(*address),
            Pointee::Import(name) => callees.imports.push(name.clone()),
            _ => callees.boundary = true,
        }
    }
    callees
}

struct Solver<'a> {
    library: &'a Library,
    found: PointsTo,
    uses: &'a BTreeMap<Address, PointerUses>,
    changed: bool,
    rounds: usize,
    this_round: FxHashMap<(Address, Pointer), Rc<Pointees>>,
}

impl<'a> Solver<'a> {
    fn new(library: &'a Library, uses: &'a BTreeMap<Address, PointerUses>) -> Self {
        let image = &library.image;
        let mut certain: BTreeSet<Address> = image.relocations.values().filter_map(|entry| entry.target).collect();
        certain.extend(image.segments.iter().flat_map(|segment| [segment.address, segment.end()]));
        certain.extend(
            image
                .objects
                .iter()
                .filter(|symbol| symbol.size > 0)
                .flat_map(|symbol| [symbol.address, symbol.address.saturating_add(symbol.size)]),
        );
        // A word that points at itself is the C runtime's `__dso_handle`, or else the head of an empty list.
        let points_at =
            |place: Address, target| image.relocations.get(&place).is_some_and(|entry| entry.target == Some(target));
        let alone = image.relocations.keys().filter(|&&place| points_at(place, place) && !points_at(place + 8, place));
        certain.extend(alone.map(|place| place + 8));
        let starts: BTreeSet<Address> = uses.values().flat_map(|its| &its.taken).chain(&certain).copied().collect();
        certain.extend(uses.values().flat_map(|its| its.stores.iter().flat_map(|store| its.addresses(store.value))));
        let maybe_fields =
            starts.iter().zip(1..).filter(|(start, _)| !certain.contains(start)).map(|(_, object)| object).collect();
        let mut found = PointsTo {
            image: image.clone(),
            starts: starts.into_iter().collect(),
            ending: Default::default(),
            escaped: Default::default(),
            maybe_fields,
            indexed: Default::default(),
            stored: Default::default(),
            set_from_outside: Default::default(),
            resolved: Default::default(),
        };
        let handed_over = uses.values().flat_map(|its| its.escapes.iter().flat_map(|&pointer| its.addresses(pointer)));
        found.ending = handed_over.map(|address| found.object(address.wrapping_sub(1))).collect();
        let mut solver = Self { library, found, uses, changed: false, rounds: 0, this_round: Default::default() };
        for symbol in &image.objects {
            let last = symbol.address.saturating_add(symbol.size.saturating_sub(1));
            solver.escape_objects((solver.found.object(symbol.address)..=solver.found.object(last)).collect());
        }
        solver
    }

    /// Says whether anything changed.
    fn round(&mut self) -> bool {
        self.changed = false;
        self.rounds += 1;
        self.this_round.clear();
        self.found.resolved.clear();
        for (&function, its) in self.uses {
            its.calls.iter().for_each(|&(_, target)| _ = self.values(function, target)); // it may have to be widened
            for &pointer in &its.escapes {
                let values = self.values(function, pointer);
                self.escape(&values);
            }
            for store in &its.stores {
                let places = self.values(function, store.address);
                let values = if store.size == 8 {
                    self.values(function, store.value)
                } else {
                    Rc::new([Pointee::Foreign].into())
                };
                let image = &self.found.image;
                let is_constant = |table: &Address| {
                    image.is_read_only(*table, 8) || image.relocations.get(table).is_some_and(|entry| entry.is_slot)
                };
                let is_own = its.tables_of(store.value).is_some_and(|tables| tables.iter().all(is_constant));
                self.store(&places, &values, store.size, is_own && store.size == 8);
                if store.size == 8 && its.is_indexed(store.value) {
                    let objects: Vec<usize> = addresses(&values).map(|address| self.found.object(address)).collect();
                    self.found.indexed.extend(objects);
                }
            }
        }
        let in_escaped = self.found.stored.iter().filter(|(cell, _)| self.found.has_escaped(**cell));
        self.escape(&in_escaped.flat_map(|(_, values)| values).cloned().collect());
        self.changed
    }

    fn escape(&mut self, values: &Pointees) {
        self.escape_objects(addresses(values).map(|address| self.found.object(address)).collect());
    }

    fn escape_objects(&mut self, mut objects: Vec<usize>) {
        while let Some(object) = objects.pop() {
            if self.found.escaped.insert(object) {
                self.changed = true;
                objects.extend(self.found.maybe_fields.get(&(object + 1)));
                let held =
                    self.found.image.relocations.range(self.found.extent(object)).filter(|(_, entry)| !entry.is_slot);
                objects.extend(held.filter_map(|(_, entry)| entry.target).map(|target| self.found.object(target)));
            }
        }
    }

    fn store(&mut self, places: &Pointees, values: &Pointees, size: u64, is_own: bool) {
        if addresses(places).count() < places.len() {
            self.escape(values);
            self.escape(places);
        }
        for address in addresses(places) {
            for cell in cells(address, size) {
                let mut known = self.found.stored.remove(&cell).unwrap_or_default();
                let mut more = if cell == address { values - &known } else { [Pointee::Foreign].into() };
                if self.rounds > EXACT_ROUNDS {
                    more = self.widened(more);
                }
                if (values.contains(&Pointee::Foreign) || more.contains(&Pointee::Foreign))
                    && !(is_own && cell == address)
                {
                    self.found.set_from_outside.insert(cell);
                }
                self.changed |= !more.is_subset(&known);
                known.extend(more);
                self.found.stored.insert(cell, known);
            }
        }
    }

    /// A pointer that is stepped in place would take new values forever, so what it points into escapes.
    fn widened(&mut self, values: Pointees) -> Pointees {
        // Data may lie in an executable segment too. That is given longer, as a call into unseen code has to show.
        let is_data = |value: &Pointee| match *value {
            Pointee::Address(address) if self.library.image.is_code(address) => {
                self.rounds > 2 * EXACT_ROUNDS && !self.library.functions.contains_key(&address)
            }
            Pointee::Address(_) => true,
            _ => false,
        };
        let (data, mut rest): (Pointees, Pointees) = values.into_iter().partition(is_data);
        self.escape(&data);
        rest.extend((!data.is_empty()).then_some(Pointee::Foreign));
        rest
    }

    fn values(&mut self, function: Address, pointer: Pointer) -> Rc<Pointees> {
        if let Some(values) = self.this_round.get(&(function, pointer)) {
            return values.clone();
        }
        let mut found = Pointees::new();
        self.uses[&function].pointers[pointer].iter().for_each(|&origin| self.add_values(function, origin, &mut found));
        let values = Rc::new(if found.len() > MOST_VALUES { self.widened(found) } else { found });
        self.this_round.insert((function, pointer), values.clone());
        values
    }

    fn add_values(&mut self, function: Address, origin: Origin, found: &mut Pointees) {
        match origin {
            Origin::Address(address) => _ = found.insert(Pointee::Address(address)),
            Origin::Foreign => _ = found.insert(Pointee::Foreign),
            Origin::Swapped { pointer, old, new } => {
                let before = self.values(function, pointer);
                found.extend(before.iter().filter(|&value| *value != Pointee::Address(old)).cloned());
                let may_match = before.contains(&Pointee::Address(old)) || before.contains(&Pointee::Foreign);
                found.extend(may_match.then_some(Pointee::Address(new)));
            }
            Origin::Loaded(pointer) | Origin::Moved(pointer, _) => {
                for value in self.values(function, pointer).iter() {
                    match (value, origin) {
                        (&Pointee::Address(cell), Origin::Loaded(_)) => found.extend(self.contents(cell)),
                        (&Pointee::Address(start), Origin::Moved(_, Some(distance))) => {
                            found.insert(Pointee::Address(start.wrapping_add_signed(distance)));
                        }
                        (&Pointee::Address(start), _) => {
                            let words = self.found.image.relocations.range(self.found.extent(self.found.object(start)));
                            let words = words.filter(|(_, entry)| !entry.is_slot);
                            found.extend(words.map(|(&word, _)| word).chain([start]).map(Pointee::Address));
                        }
                        _ => _ = found.insert(Pointee::Foreign),
                    }
                }
            }
        }
    }

    fn contents(&mut self, cell: Address) -> Pointees {
        let relocation = self.found.image.relocations.get(&cell).filter(|entry| entry.binding == Binding::Resolver);
        if let Some(resolver) = relocation.and_then(|entry| entry.target) {
            self.resolve(resolver);
        }
        self.found.contents(cell)
    }

    fn resolve(&mut self, resolver: Address) {
        let Some(its) = self.uses.get(&resolver).filter(|its| !its.returned.is_empty()) else { return };
        if !self.found.resolved.contains_key(&resolver) {
            self.found.resolved.insert(resolver, [Pointee::Foreign].into()); // what one that leads back to itself finds
            let returned =
                its.returned.iter().flat_map(|&pointer| Pointees::clone(&self.values(resolver, pointer))).collect();
            self.found.resolved.insert(resolver, returned);
        }
    }
}
