//! A second run of a function, beside the others that share the library's globals with it.
//!
//! The first run takes what lies behind each global pointer for an object of its own, and `links` only sees what one
//! function stores by name. Here the code that sets the pointers up runs too: the library's initialisers, the exports
//! that the policy leaves out, and the policy's other functions. Each may also not have run, so this covers the first run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lifter::Address;
use lifter::graphs::postorder;

use super::{Application, Left};
use crate::policy::FunctionPolicy;
use crate::timing::Subject;
use crate::timing::domain::constraints::Constraints;
use crate::timing::domain::contents::{Merge, Segment};
use crate::timing::domain::memory::{Extent, Memory};
use crate::timing::domain::objects::ObjectId;
use crate::timing::explanations::collect::Run;
use crate::timing::interpreter::{BudgetSpent, State};

/// Each function runs once more for each of the others, so a larger group keeps to its first runs.
const MOST_PEERS: usize = 32;
const MOST_STEPS_OF_PEERS: u64 = 500_000;
const MOST_READERS: usize = 32;

/// What one function does to the globals, besides leaving secrets there.
#[derive(Clone, Default)]
pub struct Sharing {
    stores_pointer: bool,
    /// The names of the arguments that a global leads to afterwards.
    kept: BTreeSet<String>,
}

#[derive(PartialEq, Eq)]
pub struct Peers {
    /// Those of the policy that put a secret or a pointer in the globals, or take what one of them keeps there.
    functions: BTreeSet<String>,
    kept: BTreeSet<String>,
    /// Initialisers, and exports that the policy leaves out.
    set_up: BTreeSet<Address>,
}

impl Peers {
    /// With the functions to run beside them. None if no secret gets into the globals, or too much code shares them.
    pub fn find(subject: &Subject, runs: &BTreeMap<String, Arc<Run>>) -> Option<(Self, BTreeSet<String>)> {
        let kept: BTreeSet<String> = runs.values().flat_map(|run| run.sharing.kept.iter().cloned()).collect();
        let takes_kept = |function: &&FunctionPolicy| function.args.iter().any(|name| kept.contains(name));
        let takers = || subject.policy.functions.values().filter(takes_kept);
        let left = || runs.values().flat_map(|run| &run.left_in_globals).filter(|secret| !secret.is_foreign);
        let has_secret = |function: &FunctionPolicy| !function.secret.is_empty() || !function.random.is_empty();
        (left().next().is_some() || takers().any(has_secret)).then_some(())?;

        let writers = runs.iter().filter(|(_, run)| run.sharing.stores_pointer).map(|(name, _)| name);
        let names = writers.chain(left().map(|secret| &secret.function)).chain(takers().map(|taker| &taker.name));
        let functions: BTreeSet<String> = names.cloned().collect();
        let steps: u64 = functions.iter().filter_map(|name| runs.get(name)).map(|run| run.steps).sum();
        (functions.len() <= MOST_PEERS && steps <= MOST_STEPS_OF_PEERS).then_some(())?;

        let is_reader = |run: &Run| !run.global_reads.is_empty() && run.steps <= MOST_STEPS_OF_PEERS;
        let mut concerned = functions.clone();
        concerned.extend(runs.iter().filter(|(_, run)| is_reader(run)).take(MOST_READERS).map(|run| run.0.clone()));
        let reads = concerned.iter().filter_map(|name| runs.get(name)).flat_map(|run| run.global_reads.iter().copied());
        let variables = reads.chain(left().map(|secret| secret.extent)).collect();
        Some((Self { functions, kept, set_up: set_up_code(subject, &variables) }, concerned))
    }

    pub fn keeps(&self, argument: &str) -> bool {
        self.kept.contains(argument)
    }
}

fn set_up_code(subject: &Subject, variables: &BTreeSet<Extent>) -> BTreeSet<Address> {
    let (library, graph) = (subject.library, subject.library.call_graph());
    let names_one = |&function: &Address| {
        subject.variables_of(function).any(|named| variables.iter().any(|variable| variable.overlaps(&named)))
    };
    let users =
        postorder(library.functions.keys().copied().filter(names_one), |callee| graph.callers(callee).iter().copied());
    let is_left_out = |function: &Address| {
        library.exported_name(*function).is_some()
            && subject.contract(*function).is_none()
            && !subject.bookkeeping.contains_key(function)
    };
    let exports: Vec<Address> = users.into_iter().filter(is_left_out).collect();
    let unloads = |function: Address| {
        let mut calls = library.functions[&function].calls();
        calls.any(|call| library.callees(call).imports.iter().any(|name| &**name == "__cxa_finalize"))
    };
    let initialisers = library.image.initialisers.iter().copied().filter(|&function| {
        library.functions.contains_key(&function) && !unloads(function) && !subject.variables_under(function).is_empty()
    });
    let exports = if exports.len() <= MOST_PEERS { exports } else { vec![] };
    initialisers.chain(exports).filter(|&function| subject.traits(function).is_small).collect()
}

impl<'a> Application<'_, 'a> {
    /// Other than the target and its `after` functions.
    pub(super) fn peers(&self) -> Vec<&'a FunctionPolicy> {
        let names = self.interpreter.refinement.peers.iter().flat_map(|peers| &peers.functions);
        let others = names.filter(|&name| self.everyone().all(|function| function.name != *name));
        others.map(|name| &self.interpreter.subject.policy.functions[name]).collect()
    }

    pub(super) fn is_kept_in_global(&self, argument: &str) -> bool {
        self.interpreter.refinement.peers.as_ref().is_some_and(|peers| peers.keeps(argument))
    }

    /// Twice, since one may build on what another leaves.
    pub(super) fn run_set_up_code(&mut self, memory: &mut Memory) -> Result<(), BudgetSpent> {
        let Some(peers) = self.interpreter.refinement.peers.clone() else { return Ok(()) };
        let (mut own, nothing) = (Memory::default(), Constraints::default());
        self.interpreter.record.is_on = false;
        for &function in peers.set_up.iter().chain(&peers.set_up) {
            let words = self.unknown_arguments();
            if let Some(left) =
                self.call(&[function], None, &words, State { memory: own.clone(), ..State::default() })?
            {
                let lasting = self.lasting(left.without_result());
                own.merge(&mut self.interpreter.domain, &lasting, Merge::Join(&nothing, &nothing));
            }
        }
        memory.merge(&mut self.interpreter.domain, &own, Merge::Join(&nothing, &nothing));
        Ok(())
    }

    pub(super) fn note_sharing(&mut self, Left { memory, .. }: &Left) {
        let (interpreter, globals) = (&*self.interpreter, [ObjectId::DATA, ObjectId::THREAD]);
        let (domain, reach) = (&interpreter.domain, self.reach(memory, globals));
        let is_stored_pointer = |object: ObjectId, segment: &Segment| {
            let bytes = Extent { object, start: segment.start, end: segment.end };
            let is_written = match globals.contains(&object) {
                true => interpreter.record.global_writes.iter().any(|written| written.overlaps(&bytes)),
                false => domain[object].is_written,
            };
            is_written && domain.is_real(&segment.word.provenance) && !self.objects_in(&segment.word).is_empty()
        };
        let stores_pointer = reach.extents.iter().any(|bytes| {
            memory.get(domain, bytes.object).segments().iter().any(|segment| is_stored_pointer(bytes.object, segment))
        });
        let is_kept = |object: &ObjectId| reach.pointers.iter().any(|place| place.object == *object);
        let given = self.objects.iter().filter(|(_, object)| is_kept(object)).map(|((_, name), _)| name);
        let made = self.created.iter().filter(|(_, word)| self.objects_in(word).iter().any(is_kept));
        let kept: Vec<String> = given.chain(made.map(|(name, _)| name)).map(|&name| name.to_owned()).collect();
        self.sharing.stores_pointer |= stores_pointer;
        self.sharing.kept.extend(kept);
    }
}
