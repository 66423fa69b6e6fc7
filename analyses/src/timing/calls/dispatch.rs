//! Calls through the library's own dispatch variables, such as the table that it picks for this processor.
//!
//! Without symbols, such a variable cannot be told from a field of the array before it, so it often counts as escaped.
//! If no code sets it from outside by name, only a function of the same kind is taken to get there by another way.

use std::collections::{BTreeMap, BTreeSet};

use lifter::ir::Kind;
use lifter::x86::registers::{ARGUMENTS, RAX, has};
use lifter::{Address, Library};

use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::pointers::Place;
use crate::timing::domain::word::Word;
use crate::timing::interpreter::Interpreter;

pub struct StandIns {
    /// By function, those that may take its place.
    alike: BTreeMap<Address, BTreeSet<Address>>,
    /// The functions that are handed on, by themselves or in a table.
    handed_on: BTreeSet<Address>,
}

fn arity(library: &Library, function: Address) -> usize {
    let reads = library.convention(function).reads;
    ARGUMENTS.iter().rposition(|&register| has(reads, register)).map_or(0, |last| last + 1)
}

/// The addresses that some code passes on, stores anywhere but in a variable that it names, or copies a table from.
fn handed_on(library: &Library) -> BTreeSet<Address> {
    let mut found = BTreeSet::new();
    let is_relocated = |address: Address| library.image.relocations.get(&address).is_some_and(|entry| !entry.is_slot);
    for (&function, code) in &library.functions {
        let names_table = || code.instructions().filter_map(|instruction| instruction.reference).any(is_relocated);
        if library.call_graph().taken_by(function).is_empty() && !names_table() {
            continue;
        }
        let body = library.body(function);
        for op in body.ops() {
            let values = match body[op].kind {
                Kind::Store if body[body.arg(op, 0)].named_address().is_none() => vec![body.arg(op, 1)],
                Kind::Load if body[op].bits > 64 => vec![body.arg(op, 0)],
                Kind::Shuffle(_) => body[op].args.to_vec(),
                Kind::Return => body
                    .returned(op)
                    .filter(|result| result.0 == RAX && library.entries.contains(&function))
                    .map(|result| result.1)
                    .collect(),
                Kind::Call(_) => ARGUMENTS.iter().filter_map(|&register| body.passed_in(op, register)).collect(),
                _ => continue,
            };
            let values = values.into_iter().flat_map(|value| body.alternatives(value));
            found.extend(values.filter_map(|value| body[value].named_address()));
        }
    }
    let listed = library
        .image
        .relocations
        .iter()
        .filter(|(cell, entry)| !entry.is_slot && library.image.is_read_only(**cell, 8));
    found.extend(listed.filter_map(|(_, entry)| entry.target).filter(|&target| is_relocated(target)));
    found.extend(library.image.objects.iter().map(|symbol| symbol.address));
    found
}

impl StandIns {
    /// A function stands in for one with as many arguments if it is handed on, by itself or in a like table.
    fn new(library: &Library, taken: &BTreeSet<Address>) -> Self {
        let points_to = library.points_to();
        let function_at = |cell: Address| library.image.relocations.get(&cell)?.target.filter(|at| taken.contains(at));
        let mut tables = BTreeMap::<Vec<usize>, Vec<(Address, Vec<Address>)>>::new();
        for bounds in points_to.starts.windows(2) {
            let functions: Vec<Address> = (bounds[0]..bounds[1]).step_by(8).map_while(function_at).collect();
            // Other variables may follow a table, so only its first functions are compared.
            let shape = functions.iter().take(2).map(|&function| arity(library, function)).collect();
            tables.entry(shape).or_default().push((bounds[0], functions));
        }
        let mut handed = BTreeMap::<usize, BTreeSet<Address>>::new();
        let handed_on = handed_on(library);
        for &function in handed_on.intersection(taken) {
            handed.entry(arity(library, function)).or_default().insert(function);
        }
        let like = |&function: &Address| (function, handed.get(&arity(library, function)).cloned().unwrap_or_default());
        let mut all: BTreeMap<Address, BTreeSet<Address>> = taken.iter().map(like).collect();
        for alike in tables.values() {
            for (_, others) in alike.iter().filter(|(start, _)| handed_on.contains(start)) {
                for (&own, &other) in alike.iter().flat_map(|(_, own)| own.iter().zip(others)) {
                    if arity(library, own) == arity(library, other) {
                        all.entry(own).or_default().insert(other);
                    }
                }
            }
        }
        let exposed = tables.into_values().flatten().filter(|(start, _)| handed_on.contains(start));
        let members: Vec<Address> = exposed.flat_map(|table| table.1).collect();
        Self { alike: all, handed_on: handed_on.into_iter().chain(members).collect() }
    }
}

impl<'a> Interpreter<'a> {
    /// Whether a pointer comes from a variable that may have escaped, and that nothing is seen to set from outside.
    fn is_from_dispatch_variable(&self, mut object: ObjectId) -> bool {
        while let Some((offset, parent)) = self.domain[object].parent {
            if parent == ObjectId::DATA {
                return offset.is_some_and(|cell| !self.subject.library.points_to().is_set_from_outside(cell as u64));
            }
            object = parent;
        }
        false
    }

    /// If a call goes through a table in a global that is the library's own until the application installs another:
    /// the functions that the application can get hold of.
    pub(super) fn installable(&self, target: &Word) -> Option<&'a BTreeSet<Address>> {
        let subject = self.subject;
        let root =
            |object| std::iter::successors(Some(object), |&child| self.domain[child].parent.map(|link| link.1)).last();
        let places = self.domain.sets.places(&target.provenance);
        let is_global = places.iter().all(|place| root(place.object) == Some(ObjectId::DATA));
        (is_global && !self.functions_in(target).is_empty() && !self.domain.sets[target.provenance.set].escaped)
            .then_some(())?;
        Some(&subject.stand_ins.get_or_init(|| StandIns::new(subject.library, &subject.statics.taken)).handed_on)
    }

    /// The other functions that a call may reach, if all that is unknown of its target comes from such a variable.
    pub(super) fn stand_ins(&self, target: &Word) -> Option<BTreeSet<Address>> {
        let (subject, own) = (self.subject, self.functions_in(target));
        let is_accounted_for = self.domain.sets.places(&target.provenance).iter().all(|place| {
            (place.object == ObjectId::DATA && place.offsets.stride == 0)
                || self.is_from_dispatch_variable(place.object)
        });
        (is_accounted_for && !own.is_empty() && !self.domain.sets[target.provenance.set].escaped).then_some(())?;
        // One that has not escaped is only set from the library's own tables, at an index that is not known.
        let is_private = |place: &Place| match self.domain[place.object].parent {
            Some((Some(cell), ObjectId::DATA)) => !subject.library.points_to().has_escaped(cell as u64),
            _ => place.object == ObjectId::DATA,
        };
        if self.domain.sets.places(&target.provenance).iter().all(is_private) {
            return Some(BTreeSet::new());
        }
        let all = subject.stand_ins.get_or_init(|| StandIns::new(subject.library, &subject.statics.taken));
        Some(own.iter().filter_map(|function| all.alike.get(function)).flatten().copied().collect())
    }
}
