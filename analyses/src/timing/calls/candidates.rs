//! Where a call through a pointer may go.
//!
//! A pointer that the analysis has followed names its targets. Any other may lead to what the lifter found for that call,
//! to the application, and to any fitting function whose address the library takes.

use std::collections::{BTreeMap, BTreeSet};

use lifter::ir::{Body, Kind, OpId};
use lifter::x86::registers::{ARGUMENTS, RAX, has};
use lifter::{Address, Library};

use super::{Arguments, Callable, Callee};
use crate::assumptions::timing::{DISPATCH_VARIABLES, INSTALLED_TABLES, OWN_CANDIDATES, REPLACED_LIBC};
use crate::libc::{self, Effect};
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::word::Word;
use crate::timing::interpreter::{Activation, Interpreter, State};

/// With no more functions to choose from than this, all are analysed.
const FEW: usize = 24;
const MOST: usize = 96;
const LARGEST_RECORD: u64 = 1024;
const LARGEST_ELEMENT: u64 = 256;
const FEWEST_ELEMENTS: u64 = 6;
const LARGEST_WRAPPER: usize = 100;

/// By offset, the functions that the library keeps or stores in a field there.
pub struct Fields(BTreeMap<i64, BTreeSet<Address>>);

/// The constant that an address adds to its base.
fn field_offset(body: &Body, address: OpId) -> Option<i64> {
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
    fn new(library: &Library, taken: &BTreeSet<Address>) -> Self {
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

fn manages_memory(name: &str) -> bool {
    libc::model(name).is_some_and(|model| matches!(model.effect, Effect::Allocate(_) | Effect::Free))
}

impl Interpreter<'_> {
    pub(super) fn callees(
        &mut self,
        activation: &Activation,
        op: OpId,
        target: &Word,
        arguments: &Arguments,
        state: &State,
    ) -> Vec<Callee> {
        let mut distinct = vec![];
        for mut callee in self.candidates(activation, op, target, arguments, state) {
            if let Callee::Function(function) = &mut callee {
                *function = self.subject.past_trampolines(*function);
            }
            if !distinct.contains(&callee) {
                distinct.push(callee);
            }
        }
        distinct
    }

    fn candidates(
        &mut self,
        activation: &Activation,
        op: OpId,
        target: &Word,
        arguments: &Arguments,
        state: &State,
    ) -> Vec<Callee> {
        let (call, site) = (&activation.program.calls[&op], activation.site(op));
        let imports = call.callees.imports.iter().map(|name| Callee::Outside(Callable::Import(name.clone())));
        let listed: Vec<Callee> =
            call.callees.functions.iter().map(|&function| Callee::Function(function)).chain(imports).collect();
        if call.callees.may_return_twice() {
            self.give_up(
                self.function_at(site),
                format!("the call of {} at {:#x} may return a second time", call.callees.imports[0], site.instruction),
            );
        }
        let mut callees: Vec<Callee> = vec![];
        let mut is_open =
            call.is_named() || target.provenance.is_none() || self.domain.sets[target.provenance.set].escaped;
        if !call.is_named() {
            callees.extend(self.functions_in(target).into_iter().map(Callee::Function));
            for place in self.domain.sets.places(&target.provenance) {
                match self.callables.get(&place.object) {
                    Some(callable) => callees.push(Callee::Outside(callable.clone())),
                    None => is_open |= place.object != ObjectId::DATA || place.offsets.stride > 0,
                }
            }
            if target.number.maybe == 0 {
                return vec![];
            }
            is_open |= callees.is_empty();
            if let Some(others) = is_open.then(|| self.stand_ins(target)).flatten().filter(|all| all.len() <= FEW) {
                self.assume(DISPATCH_VARIABLES, site);
                // Which of those that the lifter found it may hold here, the pointer itself says.
                let is_new = |callee: &Callee| !callees.contains(callee) && !listed.contains(callee);
                callees.extend(others.into_iter().map(Callee::Function).filter(is_new).collect::<Vec<_>>());
                return callees;
            }
        }
        if is_open {
            callees.extend(listed.into_iter().filter(|callee| !callees.contains(callee)).collect::<Vec<_>>());
        }
        let body = &*activation.program.body;
        let is_field = |load: OpId| {
            body[load].kind == Kind::Load
                && body.slot(load).is_none()
                && field_offset(body, body.arg(load, 0)).is_some()
        };
        let is_method = is_open && !call.is_named() && body.alternatives(call.target).into_iter().all(is_field);
        if let Some(installable) = is_method.then(|| self.installable(target)).flatten() {
            self.assume(INSTALLED_TABLES, site);
            let fitting = self
                .fitting_functions(activation, op, BTreeSet::new())
                .into_iter()
                .filter(|function| installable.contains(function));
            callees
                .extend(fitting.map(Callee::Function).filter(|callee| !callees.contains(callee)).collect::<Vec<_>>());
        } else if is_open && (call.callees.boundary || callees.is_empty()) {
            self.add_unknown_callees(activation, op, arguments, state, &mut callees);
        }
        callees
    }

    fn add_unknown_callees(
        &mut self,
        activation: &Activation,
        op: OpId,
        arguments: &Arguments,
        state: &State,
        callees: &mut Vec<Callee>,
    ) {
        let (program, site) = (&activation.program, activation.site(op));
        let is_allocator =
            |callee: &Callee| matches!(callee, Callee::Outside(Callable::Import(name)) if manages_memory(name));
        if !callees.iter().any(is_allocator) && program.body.function.instructions().count() <= LARGEST_WRAPPER {
            // `hook ? hook(size) : malloc(size)`, where both come from a global and get the same first argument.
            let first =
                |call: OpId| program.body.passed_in(call, ARGUMENTS[0]).map(|value| program.body.source_of(value));
            let from_global = program.body.alternatives(program.calls[&op].target).into_iter().all(|target| {
                program.body[target].kind == Kind::Load
                    && program.body[program.body.arg(target, 0)].named_address().is_some()
            });
            let is_instead = |other: OpId| {
                let nodes = [op, other].map(|call| program.body[call].node);
                from_global
                    && first(other) == first(op)
                    && !program.may_follow(nodes[0], nodes[1])
                    && !program.may_follow(nodes[1], nodes[0])
            };
            let beside = program
                .calls
                .iter()
                .filter(|(other, _)| is_instead(**other))
                .flat_map(|(_, call)| &call.callees.imports);
            if let Some(name) = beside.filter(|name| manages_memory(name)).min() {
                callees.retain(|callee| *callee != Callee::Function(program.body.function.address));
                callees.push(Callee::Outside(Callable::Import(name.clone())));
            }
        }
        let has_model =
            |callee: &Callee| matches!(callee, Callee::Outside(Callable::Import(name)) if libc::model(name).is_some());
        if callees.iter().any(has_model) {
            return self.assume(REPLACED_LIBC, site);
        }
        let has_secret = self.secrecy_in_reach(&arguments.set, state).or_else(|| self.global_secrecy(state)).is_some();
        // What a fatal error's handler is given would escape on all other paths too.
        if !program.body.may_return_from(program.body[op].node)
            && self.thrown.is_none()
            && !self.leads_to_more_work(activation, op)
        {
            let crosses = self.secrecy_in_reach(&arguments.set, state).is_some();
            return self.note_boundary(site, None, crosses);
        }
        if has_secret && program.body.may_return_from(program.body[op].node) {
            let is_lost = self.domain.sets[activation.value(program.calls[&op].target).provenance.set].escaped;
            let lost = if is_lost { self.lost_functions() } else { BTreeSet::new() };
            let fitting = self.fitting_functions(activation, op, lost).into_iter().map(Callee::Function);
            callees.extend(fitting.filter(|callee| !callees.contains(callee)).collect::<Vec<_>>());
        }
        callees.push(Callee::Application);
    }

    /// Whether anything follows a call but a few steps that end the program.
    fn leads_to_more_work(&self, activation: &Activation, call: OpId) -> bool {
        let (program, body) = (&*activation.program, &*activation.program.body);
        let later = lifter::graphs::postorder([body[call].node], |node| body[node].successors.iter().copied());
        let mut ops = later
            .iter()
            .flat_map(|&node| &body[node].ops)
            .filter(|&&op| body[op].address > body[call].address || body[op].node != body[call].node);
        ops.any(|&op| match body[op].kind {
            Kind::Call(_) => {
                !program.calls[&op].callees.imports.iter().any(|name| lifter::recovery::never_returns(name))
            }
            Kind::Branch | Kind::Switch | Kind::Latency => true,
            Kind::Load | Kind::Store => body.slot(op).is_none(),
            _ => false,
        })
    }

    fn fitting_functions(&mut self, activation: &Activation, op: OpId, lost: BTreeSet<Address>) -> Vec<Address> {
        let (subject, body, site) = (self.subject, &*activation.program.body, activation.site(op));
        let unset = &ARGUMENTS[activation.program.calls[&op].arity..];
        let fits = |&function: &Address| {
            let reads = subject.library.convention(function).reads;
            // One that calls through the ABI itself seems to read every register.
            ARGUMENTS.iter().all(|&register| has(reads, register))
                || unset.iter().all(|&register| !has(reads, register))
        };
        if subject.statics.taken.len() <= FEW {
            return subject.statics.taken.iter().copied().filter(fits).collect();
        }
        self.assume(OWN_CANDIDATES, site);
        let fields = subject.fields.get_or_init(|| Fields::new(subject.library, &subject.statics.taken));
        let loads = body
            .alternatives(activation.program.calls[&op].target)
            .into_iter()
            .filter(|&target| body[target].kind == Kind::Load && body.slot(target).is_none());
        let offsets = loads.filter_map(|load| field_offset(body, body.arg(load, 0)));
        let found: BTreeSet<Address> =
            offsets.filter_map(|offset| fields.0.get(&offset)).flatten().copied().chain(lost).filter(fits).collect();
        if found.len() > MOST {
            let reason = format!(
                "the call at {:#x} may reach {} of the library's functions; say which with `fixed` or `after`",
                site.instruction,
                found.len()
            );
            self.give_up(self.function_at(site), reason);
            return vec![];
        }
        found.into_iter().collect()
    }
}
