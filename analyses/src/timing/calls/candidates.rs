//! Where a call through a pointer may go.
//!
//! A pointer that the analysis has followed names its targets. Any other may lead to what the lifter found for that call,
//! to the application, and to any fitting function whose address the library takes.

use std::collections::BTreeSet;

use lifter::Address;
use lifter::ir::{Kind, OpId};
use lifter::x86::registers::{ARGUMENTS, has};

use super::fields::{Fields, field_offset, manages_memory};
use super::{Arguments, Callable, Callee};
use crate::assumptions::timing::{DISPATCH_VARIABLES, INSTALLED_TABLES, OWN_CANDIDATES, REPLACED_LIBC};
use crate::libc;
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::word::Word;
use crate::timing::interpreter::{Activation, Interpreter, State};

/// With no more functions to choose from than this, all are analysed.
const FEW: usize = 24;
const MOST: usize = 96;
const LARGEST_WRAPPER: usize = 100;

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
                .fitting_functions(activation, op, BTreeSet::new(), false)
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
        let crosses = self.secrecy_in_reach(&arguments.set, state).is_some();
        let has_secret = crosses || self.global_secrecy(state).is_some();
        // What a fatal error's handler is given would escape on all other paths too.
        if !program.body.may_return_from(program.body[op].node)
            && self.thrown.is_none()
            && !self.leads_to_more_work(activation, op)
        {
            return self.note_boundary(site, None, crosses);
        }
        if has_secret && program.body.may_return_from(program.body[op].node) {
            let is_lost = self.domain.sets[activation.value(program.calls[&op].target).provenance.set].escaped;
            let lost = if is_lost { self.lost_functions() } else { BTreeSet::new() };
            let fitting = self.fitting_functions(activation, op, lost, crosses).into_iter().map(Callee::Function);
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

    /// A larger library's are narrowed down to the `lost` ones and to those that it keeps at the same offset.
    fn fitting_functions(
        &mut self,
        activation: &Activation,
        op: OpId,
        lost: BTreeSet<Address>,
        is_given_secret: bool,
    ) -> Vec<Address> {
        let (subject, body, site) = (self.subject, &*activation.program.body, activation.site(op));
        let unset = &ARGUMENTS[activation.program.calls[&op].arity..];
        let fits = |&function: &Address| {
            let reads = subject.library.convention(function).reads;
            // One that calls through the ABI itself seems to read every register.
            ARGUMENTS.iter().all(|&register| has(reads, register))
                || unset.iter().all(|&register| !has(reads, register))
        };
        if subject.statics.taken.len() <= if is_given_secret { MOST } else { FEW } {
            return subject.statics.taken.iter().copied().filter(fits).collect();
        }
        self.assume(OWN_CANDIDATES, site);
        let fields = subject.fields.get_or_init(|| Fields::new(subject.library, &subject.statics.taken));
        let loads = body
            .alternatives(activation.program.calls[&op].target)
            .into_iter()
            .filter(|&target| body[target].kind == Kind::Load && body.slot(target).is_none());
        let offsets = loads.filter_map(|load| field_offset(body, body.arg(load, 0)));
        let found: BTreeSet<Address> = offsets.flat_map(|offset| fields.at(offset)).chain(lost).filter(fits).collect();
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
