//! Which functions a method may be, judged only by the offset that it is read from.

use std::collections::{BTreeMap, BTreeSet};

use lifter::ir::{Body, Kind, OpId};
use lifter::x86::registers::RAX;
use lifter::{Address, Library};

use crate::libc::{self, Effect};

const LARGEST_RECORD: u64 = 1024;
const LARGEST_ELEMENT: u64 = 256;
const FEWEST_ELEMENTS: u64 = 6;

/// By offset, the functions that the library keeps or stores in a field there.
pub struct Fields(BTreeMap<i64, BTreeSet<Address>>);

/// The constant that an address adds to its base.
pub(super) fn field_offset(body: &Body, address: OpId) -> Option<i64> {
    let address = &body[body.source_of(address)];
    match address.kind {
        Kind::Address(_) => None,
        Kind::Add => Some(address.args.iter().find_map(|&arg| body[arg].constant()).unwrap_or(0) as i64),
        _ => Some(0),
    }
}

/// If the first function of a table starts a column of them, the size of its records.
fn record_size(library: &Library, first: Address) -> Option<u64> {
    let end = library.points_to().rest_of_object(first).end;
    let holds_function = |cell: Address| {
        let target = library.image.relocations.get(&cell).and_then(|relocation| relocation.target);
        cell < end && target.is_some_and(|target| library.functions.contains_key(&target))
    };
    (16..LARGEST_ELEMENT).step_by(8).find(|size| (1..FEWEST_ELEMENTS).all(|index| holds_function(first + index * size)))
}

/// The small functions that may look a method up in a table for their caller, each with the methods there.
fn getters(library: &Library, taken: &BTreeSet<Address>) -> BTreeMap<Address, BTreeSet<Address>> {
    let graph = library.call_graph();
    let only_searches = |&function: &Address| {
        let mut callees = library.functions[&function].calls().map(|call| library.callees(call));
        callees.all(|callees| !callees.boundary && !callees.imports.iter().any(|name| manages_memory(name)))
    };
    let listed = library.functions.keys().map(|&function| (function, functions_in_tables(library, function, taken)));
    let mut found = BTreeMap::<Address, BTreeSet<Address>>::new();
    for (searcher, methods) in listed.filter(|(function, methods)| !methods.is_empty() && only_searches(function)) {
        for &getter in graph.callers(searcher).iter().filter(|caller| only_searches(caller)).chain([&searcher]) {
            found.entry(getter).or_default().extend(&methods);
        }
    }
    found
}

fn functions_in_tables(library: &Library, function: Address, taken: &BTreeSet<Address>) -> BTreeSet<Address> {
    let named = library.functions[&function].instructions().filter_map(|instruction| instruction.reference);
    let tables = named.filter(|&address| !library.image.is_code(address));
    let cells = tables.flat_map(|table| library.image.relocations.range(library.points_to().rest_of_object(table)));
    cells.filter(|cell| !cell.1.is_slot).filter_map(|cell| cell.1.target).filter(|at| taken.contains(at)).collect()
}

impl Fields {
    pub(super) fn at(&self, offset: i64) -> impl Iterator<Item = Address> + '_ {
        self.0.get(&offset).into_iter().flatten().copied()
    }

    pub(super) fn new(library: &Library, taken: &BTreeSet<Address>) -> Self {
        let (mut fields, starts) = (BTreeMap::<i64, BTreeSet<Address>>::new(), &library.points_to().starts);
        let mut periods = BTreeMap::new();
        for (&place, relocation) in library.image.relocations.iter().filter(|(_, relocation)| !relocation.is_slot) {
            let Some(function) = relocation.target.filter(|target| taken.contains(target)) else { continue };
            // The lifter follows any other record to every call that it reaches.
            if !library.points_to().has_escaped(place) {
                continue;
            }
            let start = starts[..starts.partition_point(|&start| start <= place)].last();
            let Some(&start) = start else { continue };
            let period = *periods.entry(start).or_insert_with(|| record_size(library, place));
            for offset in [Some(place - start), period.map(|size| (place - start) % size)].into_iter().flatten() {
                if offset < LARGEST_RECORD {
                    fields.entry(offset as i64).or_default().insert(function);
                }
            }
        }
        let (tables, graph) = (getters(library, taken), library.call_graph());
        let mut storers: BTreeSet<Address> = tables.keys().flat_map(|&getter| graph.callers(getter)).copied().collect();
        storers.extend(library.functions.keys().filter(|&&function| !graph.taken_by(function).is_empty()));
        for function in storers {
            let body = library.body(function);
            for store in body.ops().filter(|&op| body[op].kind == Kind::Store && body.slot(op).is_none()) {
                let Some(offset) = field_offset(&body, body.arg(store, 0)) else { continue };
                let value = body.source_of(body.arg(store, 1));
                let lanes =
                    if matches!(body[value].kind, Kind::Shuffle(_)) { body[value].args.to_vec() } else { vec![value] };
                for (lane, value) in (0..).step_by(8).zip(lanes) {
                    let stored = body.alternatives(value).into_iter().filter_map(|value| body[value].named_address());
                    let field = fields.entry(offset + lane).or_default();
                    field.extend(stored.filter(|address| taken.contains(address)));
                    let getters = (body[value].kind == Kind::Result(RAX))
                        .then(|| library.callees_of(&body, body.arg(value, 0)).functions);
                    field.extend(getters.iter().flatten().filter_map(|getter| tables.get(getter)).flatten());
                }
            }
        }
        Self(fields)
    }
}

pub(super) fn manages_memory(name: &str) -> bool {
    libc::model(name).is_some_and(|model| matches!(model.effect, Effect::Allocate(_) | Effect::Free))
}
