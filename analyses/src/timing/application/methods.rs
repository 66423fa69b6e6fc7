//! A function of the library that is left beside a secret is there for the application to call.
//!
//! A later policy function that calls it knows its arguments. Without one, they have to be guessed.

use std::collections::BTreeSet;

use lifter::Address;
use lifter::x86::registers::ARGUMENTS;

use super::{Application, Left};
use crate::policy::FunctionPolicy;
use crate::timing::domain::constraints::Constraints;
use crate::timing::domain::contents::Merge;
use crate::timing::domain::memory::Memory;
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::word::Word;
use crate::timing::facts::{Region, Space};
use crate::timing::interpreter::{BudgetSpent, State};

const LARGEST_TABLE: u64 = 512;
const MOST_STATES: usize = 4;
/// One method may prepare what another leaks, as `update` does for `final`.
const MOST_PASSES: usize = 3;

struct Method {
    function: Address,
    /// The pointers that it may be meant to get: to the object that holds it, or from that to a secret.
    receivers: Vec<Word>,
}

impl Application<'_, '_> {
    pub(super) fn run_methods(&mut self, before: &Memory, left: &Left) -> Result<(), BudgetSpent> {
        let has_followers =
            self.interpreter.subject.policy.followers(self.target).any(|other| other.name != self.target.name);
        let mut methods = self.methods_left(before, left, !has_followers);
        let uncalled = &self.interpreter.refinement.uncalled_methods;
        let deferred = methods.extract_if(.., |method| has_followers && !uncalled.contains(&method.function));
        self.methods_left.extend(deferred.map(|method| method.function));
        if methods.is_empty() {
            return Ok(());
        }
        self.interpreter.record.is_on = true;
        let (mut all, nothing) = (left.clone(), Constraints::default());
        let mut is_used = self.interpreter.record.uses_secret;
        for _ in 0..MOST_PASSES {
            let memory = self.lasting(all.clone());
            for method in &methods {
                if let Some(after) = self.call_method(method, &memory)? {
                    all.memory.merge(&mut self.interpreter.domain, &after.memory, Merge::Join(&nothing, &nothing));
                    is_used = true;
                }
            }
            let after = self.lasting(all.clone());
            if !self.spreads_secret(&memory, &after) {
                break;
            }
        }
        self.interpreter.record.uses_secret |= is_used;
        Ok(())
    }

    /// With the first choice of a receiver and its position under which it uses a secret.
    fn call_method(&mut self, method: &Method, memory: &Memory) -> Result<Option<Left>, BudgetSpent> {
        self.interpreter.record.uses_secret = false;
        for position in 0..ARGUMENTS.len() {
            for &receiver in &method.receivers {
                let mut words = self.unknown_arguments();
                words[position] = receiver;
                let state = State { memory: memory.clone(), ..State::default() };
                let left = self.call(&[method.function], None, &words, state)?;
                if self.interpreter.record.uses_secret {
                    return Ok(left);
                }
            }
        }
        Ok(None)
    }

    pub(super) fn unknown_arguments(&mut self) -> Vec<Word> {
        let domain = &mut self.interpreter.domain;
        let mut unknown = |_| {
            let object = domain.add_given_object(Region::named(Space::Argument, "an argument"));
            domain.perhaps_pointer_to(object)
        };
        ARGUMENTS.iter().map(&mut unknown).collect()
    }

    /// Those that were not beside a secret `before` the target ran. A table has methods for all uses of its object, so
    /// it counts only if the target stored it, and `with_tables`: no later policy function says which use is meant.
    fn methods_left(&mut self, before: &Memory, left: &Left, with_tables: bool) -> Vec<Method> {
        let own = self.objects.iter().filter(|((owner, _), _)| owner.is_none()).map(|(_, &object)| object);
        let made = self.created.values().chain([&left.result]).flat_map(|word| self.objects_in(word));
        let reach = self.reach(&left.memory, own.chain(made));
        let holders: BTreeSet<ObjectId> = reach.extents.iter().map(|extent| extent.object).collect();
        let old_in_tables = before.objects().into_iter().flat_map(|object| self.methods_in(object, before)[1].clone());
        let (old_in_tables, mut found) = (old_in_tables.collect::<BTreeSet<_>>(), vec![]);
        let is_state = |&&object: &&ObjectId| {
            object != ObjectId::DATA
                && self.interpreter.domain[object].is_written
                && self.leads_to_secret(&left.memory, object)
        };
        let states: Vec<ObjectId> = holders.iter().filter(is_state).copied().take(MOST_STATES).collect();
        let states: Vec<Word> = states.into_iter().map(|object| self.interpreter.domain.pointer_to(object)).collect();
        for holder in holders.into_iter().filter(|&holder| holder != ObjectId::DATA) {
            let ([direct, in_tables], [old_direct, _]) =
                (self.methods_in(holder, &left.memory), self.methods_in(holder, before));
            let mut new = if with_tables { &in_tables - &old_in_tables } else { BTreeSet::new() };
            let is_old = |method: &Address| old_direct.contains(method) && self.leads_to_secret(before, holder);
            new.extend(direct.into_iter().filter(|method| !is_old(method)));
            if new.is_empty() || !self.leads_to_secret(&left.memory, holder) {
                // A table on the heap, or an output of its own, has the methods of whatever else the call has made.
                let stored = new.into_iter().filter(|method| with_tables && !old_direct.contains(method));
                found.extend(stored.map(|function| Method { function, receivers: states.clone() }));
                continue;
            }
            let fields = left.memory.get(&self.interpreter.domain, holder).clone();
            let pointers = fields.segments().iter().filter(|field| field.size == 8).map(|field| field.word);
            let is_state = |word: &Word| {
                word.provenance.is_pointer()
                    && self.objects_in(word).iter().any(|&object| self.leads_to_secret(&left.memory, object))
            };
            let mut receivers: Vec<Word> = pointers.filter(is_state).collect();
            receivers.insert(0, self.interpreter.domain.pointer_to(holder));
            // What is handed out may be a base that is embedded in the object.
            let handed_out = self.interpreter.domain.sets.sole(&left.result.provenance);
            if handed_out.is_some_and(|place| place.object == holder && place.offsets.low != 0) {
                receivers.insert(0, left.result);
            }
            found.extend(new.into_iter().map(|function| Method { function, receivers: receivers.clone() }));
        }
        let mut returned = self.interpreter.functions_in(&left.result);
        if with_tables {
            returned.extend(self.functions_behind(&left.result).into_iter().chain(self.methods_of_singleton(left)));
        }
        let global = self.leads_to_secret(&left.memory, ObjectId::DATA).then_some(left.result);
        for function in returned.into_iter().map(|function| self.interpreter.subject.past_trampolines(function)) {
            found.push(Method { function, receivers: states.iter().copied().chain(global).collect() });
        }
        found.retain(|method| self.interpreter.subject.contract(method.function).is_none());
        found
    }

    fn leads_to_secret(&self, memory: &Memory, object: ObjectId) -> bool {
        self.reach(memory, [object]).secrecy.is_some()
    }

    /// Those that the target has stored in the variable that it returns.
    fn methods_of_singleton(&self, left: &Left) -> Vec<Address> {
        let interpreter = &*self.interpreter;
        let place =
            interpreter.domain.sets.sole(&left.result.provenance).filter(|place| place.object == ObjectId::DATA);
        let Some(start) = place.and_then(|place| place.offsets.exact()) else { return vec![] };
        let end = interpreter.subject.library.points_to().rest_of_object(start as u64).end as i64;
        let fields = left.memory.get(&interpreter.domain, ObjectId::DATA).between(start, end).iter();
        fields.flat_map(|field| interpreter.functions_in(&field.word)).collect()
    }

    /// Those in its fields, and those in the tables there. What a policy function finds with `via` is left out.
    fn methods_in(&self, holder: ObjectId, memory: &Memory) -> [BTreeSet<Address>; 2] {
        let (interpreter, subject) = (&*self.interpreter, self.interpreter.subject);
        let is_related = |function: &&FunctionPolicy| {
            let mut earlier = subject.policy.earlier(function).into_iter();
            earlier.any(|earlier| self.everyone().any(|own| own.name == earlier.name))
        };
        let found_via = subject.policy.functions.values().filter(|function| function.via.is_some()).filter(is_related);
        let listed: Vec<i64> = found_via.filter_map(|function| Some(function.via.as_ref()?.span?.0)).collect();
        let (mut direct, mut in_tables) = (vec![], vec![]);
        for field in memory.get(&interpreter.domain, holder).segments() {
            if field.size == 8 && !listed.contains(&field.start) {
                direct.extend(interpreter.functions_in(&field.word));
                in_tables.extend(self.functions_behind(&field.word));
            }
        }
        [direct, in_tables].map(|all| all.into_iter().map(|method| subject.past_trampolines(method)).collect())
    }

    /// Those in the tables that a word points to.
    fn functions_behind(&self, word: &Word) -> Vec<Address> {
        let (interpreter, library) = (&*self.interpreter, self.interpreter.subject.library);
        let places = interpreter.domain.sets.places(&word.provenance);
        let starts = places.iter().filter(|place| place.object == ObjectId::DATA).filter_map(|at| at.offsets.exact());
        let is_function = |target: &Address| library.functions.contains_key(target);
        let functions = |start: i64| {
            let table = library.points_to().rest_of_object(start as u64);
            let cells = library.image.relocations.range(table.start..table.end.min(table.start + LARGEST_TABLE));
            let targets = cells.filter(|(_, cell)| !cell.is_slot).filter_map(|(_, cell)| cell.target);
            // A table may hold names. The next one starts with its class.
            let is_text = |target: &Address| library.image.segment_at(*target).is_some_and(|segment| !segment.writable);
            targets.skip_while(|target| !is_function(target)).take_while(is_text).filter(is_function)
        };
        starts.flat_map(functions).collect()
    }
}
