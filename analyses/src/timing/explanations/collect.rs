//! Joins what the interpreter saw in each context into facts about instructions, and those of all policy functions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lifter::ir::{Body, Kind, NodeId};
use lifter::listing::Function;
use lifter::{Address, Library};

use super::placement::{access, include};
use super::trails::shortened;
use crate::assumptions::Assumption;
use crate::assumptions::timing::{BOUNDARY, FIXED_TIME, MEMORY_SAFETY, NO_OVERLAP, STATED_SECRETS};
use crate::findings::LeakKind;
use crate::policy::FunctionPolicy;
use crate::timing::application::globals::GlobalSecret;
use crate::timing::application::peers::{Peers, Sharing};
use crate::timing::bulk::GIVEN;
use crate::timing::domain::memory::Extent;
use crate::timing::domain::pointers::{Offsets, Place};
use crate::timing::facts::{Access, CallTree, Context, FunctionFacts, Sensitivity, Target, Witness};
use crate::timing::interpreter::record::Touch;
use crate::timing::interpreter::{Interpreter, Site};
use crate::timing::{Settings, Subject};

const MOST_SITES: usize = 6;
const LARGEST_TABLE: i64 = 1 << 14;

/// One policy function's analysis.
#[derive(Clone)]
pub struct Run {
    functions: BTreeMap<Address, FunctionFacts>,
    tree: Option<Arc<CallTree>>,
    unknown: BTreeMap<Address, String>,
    assumptions: BTreeMap<Assumption, BTreeSet<(Address, Address)>>,
    boundaries: BTreeMap<(Address, Address, Option<String>), bool>,
    /// The functions that stand for it in a report: its own, or for `via` those that ran first.
    entries: BTreeSet<Address>,
    /// For `via`, its name and its code, if the pointer can lead to only one function.
    found_via: Option<(String, Address)>,
    /// The code on which the result rests, that of the `after` functions included.
    code: Vec<(Arc<Function>, Arc<Body>)>,
    settings: Settings,
    pub is_spent: bool,
    pub steps: u64,
    pub global_reads: BTreeSet<Extent>,
    pub given_globals: BTreeSet<GlobalSecret>,
    pub left_in_globals: BTreeSet<GlobalSecret>,
    pub sharing: Sharing,
    /// Those that it has run beside, or has been tried with.
    pub peers: Option<Arc<Peers>>,
    /// Functions that it leaves beside a secret, and that it counts on later policy functions to call.
    pub methods_left: BTreeSet<Address>,
}

impl Run {
    pub fn new(mut interpreter: Interpreter, function: &FunctionPolicy, mut entries: BTreeSet<Address>) -> Self {
        let subject = interpreter.subject;
        let only = entries.first().filter(|_| function.via.is_some() && entries.len() == 1);
        let found_via = only.map(|&address| (function.name.clone(), address));
        if entries.is_empty() {
            let own = function.addresses.iter().chain(
                subject
                    .policy
                    .earlier(function)
                    .into_iter()
                    .filter(|_| function.via.is_some())
                    .flat_map(|other| &other.addresses),
            );
            entries.extend(own);
        }
        let (functions, contexts) = facts_of(&mut interpreter, &entries);
        let has_lookup = interpreter.record.sinks.keys().any(|sink| sink.2 == LeakKind::SecretAddress);
        let has_all_calls = interpreter.record.in_detail && interpreter.bulk.applied.is_empty();
        let tree = (subject.settings.call_trees && has_lookup && has_all_calls).then(|| {
            let roots = interpreter
                .record
                .contexts
                .iter()
                .copied()
                .filter(|&context| interpreter.contexts[context].caller.is_none());
            Arc::new(CallTree { entry: entries.first().copied().unwrap_or(0), roots: roots.collect(), contexts })
        });
        let entered: BTreeSet<Address> = interpreter.contexts.iter().map(|context| context.function).collect();
        let record = interpreter.record;
        let mut unknown = record.unknown;
        // What an `after` function does is then not known, and so neither is what this one starts from.
        if let Some((&inner, reason)) = unknown.iter().find(|(inner, _)| !functions.contains_key(inner)) {
            let reason = format!("it runs after {}, where {reason}", subject.library.name(inner));
            unknown.retain(|inner, _| functions.contains_key(inner));
            unknown.extend(entries.iter().map(|&entry| (entry, reason.clone())));
        }
        Self {
            code: entered
                .iter()
                .map(|function| (subject.library.functions[function].clone(), subject.library.body(*function)))
                .collect(),
            settings: subject.settings,
            assumptions: record.assumptions,
            boundaries: record.boundaries,
            global_reads: record.global_reads,
            is_spent: false,
            steps: interpreter.steps,
            given_globals: BTreeSet::new(),
            left_in_globals: BTreeSet::new(),
            methods_left: BTreeSet::new(),
            sharing: Sharing::default(),
            peers: None,
            functions,
            tree,
            unknown,
            entries,
            found_via,
        }
    }

    /// The result of a run beside the peers, unless that gave up. What this one hands on to other functions stays.
    pub fn with_peers(&self, wider: Self, peers: Arc<Peers>) -> Self {
        let is_complete = wider.unknown.keys().all(|function| self.unknown.contains_key(function));
        let mut run = Self { peers: Some(peers), ..self.clone() };
        if is_complete && !wider.is_spent {
            (run.functions, run.tree, run.code) = (wider.functions, wider.tree, wider.code);
            (run.assumptions, run.boundaries) = (wider.assumptions, wider.boundaries);
        }
        run
    }

    pub fn has_entered(&self, function: Address) -> bool {
        self.functions.contains_key(&function)
    }

    pub fn give_up(&mut self, reason: String) {
        for &entry in &self.entries {
            self.unknown.entry(entry).or_insert_with(|| reason.clone());
        }
    }

    /// Other than those that the policy accepts.
    pub fn has_findings(&self, subject: &Subject) -> bool {
        !self.unknown.is_empty() || self.open_findings(subject).next().is_some()
    }

    /// A secret index into a small table is hardly ever a false finding.
    pub fn only_has_lookups(&self, subject: &Subject) -> bool {
        let is_table = |target: &Target| target.high - target.low < LARGEST_TABLE;
        let is_lookup = |access: &Access| !access.line_is_secret || access.targets.iter().all(is_table);
        self.unknown.is_empty()
            && self.open_findings(subject).all(|(function, instruction, kind)| {
                kind == LeakKind::SecretAddress
                    && self.functions[&function].accesses.get(&instruction).is_some_and(|all| all.iter().all(is_lookup))
            })
    }

    pub fn has_each_finding_of(&self, other: &Self, subject: &Subject) -> bool {
        let own: BTreeSet<_> = self.open_findings(subject).collect();
        other.open_findings(subject).all(|finding| own.contains(&finding))
    }

    /// Both runs cover every call, so a finding that the other lacks is false.
    pub fn keep_findings_of(&mut self, other: &Self) {
        if other.is_spent || !other.unknown.is_empty() {
            return;
        }
        for (function, facts) in &mut self.functions {
            let theirs = other.functions.get(function);
            let leaks = |at: Address, kind| theirs.is_some_and(|theirs| theirs.witnesses.contains_key(&(at, kind)));
            facts.witnesses.retain(|&(at, kind), _| leaks(at, kind));
            facts.branches.retain(|&at| leaks(at, LeakKind::SecretBranch));
            facts.compares.retain(|&at, _| leaks(at, LeakKind::SecretBranch));
            facts.latencies.retain(|&at, _| leaks(at, LeakKind::SecretLatency));
            let public = facts.accesses.iter_mut().filter(|(at, _)| !leaks(**at, LeakKind::SecretAddress));
            public.flat_map(|(_, all)| all).for_each(|access| (access.secret, access.line_is_secret) = (0, false));
        }
    }

    pub fn count_findings(&self, subject: &Subject) -> usize {
        self.open_findings(subject).count()
    }

    pub fn leaking_functions(&self, subject: &Subject) -> BTreeSet<Address> {
        self.open_findings(subject).map(|(function, ..)| function).collect()
    }

    fn open_findings(&self, subject: &Subject) -> impl Iterator<Item = (Address, Address, LeakKind)> {
        let all = self
            .functions
            .iter()
            .flat_map(|(&function, facts)| facts.witnesses.iter().map(move |found| (function, found)));
        let mut counts = BTreeMap::<(&str, LeakKind), usize>::new();
        for (_, (&(_, kind), witness)) in all.clone() {
            witness.exports.iter().for_each(|export| *counts.entry((export, kind)).or_default() += 1);
        }
        let is_accepted =
            |export: &str, kind: LeakKind| subject.accepted_count(export, kind) >= counts[&(export, kind)];
        let open =
            all.filter(|(_, ((_, kind), witness))| !witness.exports.iter().all(|export| is_accepted(export, *kind)));
        open.map(|(function, (&(instruction, kind), _))| (function, instruction, kind)).collect::<Vec<_>>().into_iter()
    }

    /// The same SSA form means the same code, under the same conventions.
    pub fn is_current(&self, library: &Library, settings: Settings) -> bool {
        let is_same = |(function, body): &(Arc<Function>, Arc<Body>)| {
            library
                .functions
                .get(&function.address)
                .is_some_and(|now| Arc::ptr_eq(now, function) && Arc::ptr_eq(&library.body(now.address), body))
        };
        self.settings == settings && self.code.iter().all(is_same)
    }
}

/// By function and by context.
pub fn facts_of(
    interpreter: &mut Interpreter,
    entries: &BTreeSet<Address>,
) -> (BTreeMap<Address, FunctionFacts>, Vec<Context>) {
    add_reloads(interpreter);
    let contexts = contexts(interpreter);
    let mut functions = function_facts(interpreter, &contexts, entries);
    let mut applied: Vec<_> = interpreter.bulk.applied.iter().collect();
    applied.sort_by_key(|(_, (order, ..))| *order);
    for ((_, export), (_, effect, given)) in applied {
        let (source, mut start) = interpreter.trails.explain(*given, 0);
        start.pop();
        let in_caller = |witness: &Witness| {
            let exports =
                witness.exports.iter().map(|name| if name.is_empty() { export.to_string() } else { name.clone() });
            let mut own = Witness { entry_points: entries.clone(), exports: exports.collect(), ..witness.clone() };
            if own.source == GIVEN {
                (own.source, own.trace) = (source.clone(), shortened([&start[..], &own.trace].concat()));
            }
            own
        };
        for (&function, facts) in &effect.facts {
            functions.entry(function).or_default().include_as(facts, in_caller);
        }
    }
    (functions, contexts)
}

/// The interpreter skips the spills and reloads that SSA forwards. The cache sees them all the same.
fn add_reloads(interpreter: &mut Interpreter) {
    let reached: Vec<(usize, NodeId)> = interpreter.record.reached.iter().copied().collect();
    for (context, node) in reached {
        let body = interpreter.subject.library.body(interpreter.contexts[context].function);
        for (op, slot) in body[node].ops.iter().filter_map(|&op| Some((op, body.slot(op)?))) {
            let anchor = Site {
                context,
                instruction: if slot.anchor == body.stack_pointer { 0 } else { body[slot.anchor].address },
            };
            let place =
                interpreter.frame_at(anchor).map(|object| Place { object, offsets: Offsets::exactly(slot.offset) });
            let touch = || Touch {
                places: place.into_iter().collect(),
                escaped: place.is_none(),
                size: body[op].bits as i64 / 8,
                ..Touch::default()
            };
            interpreter
                .record
                .touches
                .entry((Site { context, instruction: body[op].address }, body[op].kind == Kind::Store))
                .or_insert_with(touch);
        }
    }
}

fn contexts(interpreter: &Interpreter) -> Vec<Context> {
    let (record, library) = (&interpreter.record, interpreter.subject.library);
    let mut contexts: Vec<Context> = interpreter
        .contexts
        .iter()
        .map(|context| Context { function: context.function, ..Context::default() })
        .collect();
    for &context in &record.contexts {
        if let Some((caller, call)) = interpreter.contexts[context].caller {
            contexts[caller].callees.entry(call).or_default().push(context);
        }
    }
    for &(context, node) in record.reached.iter().filter(|(_, node)| *node != NodeId::START) {
        let label = interpreter.subject.program(contexts[context].function).body[node].label;
        contexts[context].reached.insert(label);
    }
    for (&(site, store), touch) in &record.touches {
        include(
            contexts[site.context].accesses.entry(site.instruction).or_default(),
            &access(&interpreter.domain, &library.image, touch, store),
        );
    }
    for site in &record.foreign {
        contexts[site.context].foreign.insert(site.instruction);
    }
    contexts
}

fn function_facts(
    interpreter: &Interpreter,
    contexts: &[Context],
    entries: &BTreeSet<Address>,
) -> BTreeMap<Address, FunctionFacts> {
    let (record, mut functions) = (&interpreter.record, BTreeMap::<Address, FunctionFacts>::new());
    for context in record.contexts.iter().map(|&context| &contexts[context]) {
        let facts = functions.entry(context.function).or_default();
        facts.reached.extend(&context.reached);
        for (&instruction, accesses) in &context.accesses {
            accesses.iter().for_each(|access| include(facts.accesses.entry(instruction).or_default(), access));
        }
    }
    for (&(function, op), &part) in &record.values {
        functions.entry(function).or_default().values.insert(op, part);
    }
    for (&(function, instruction, kind), sink) in &record.sinks {
        let facts = functions.entry(function).or_default();
        match (&sink.compares, kind) {
            (Some(name), _) => _ = facts.compares.insert(instruction, (name.clone(), sink.operands[0])),
            (None, LeakKind::SecretBranch) => _ = facts.branches.insert(instruction),
            (None, LeakKind::SecretLatency) => _ = facts.latencies.insert(instruction, sink.operands.clone()),
            _ => {}
        }
        let (source, trace) = interpreter.trails.explain(sink.trail, instruction);
        let exports = sink.exports.iter().map(|name| name.to_string()).collect();
        facts.witnesses.insert((instruction, kind), Witness { source, trace, entry_points: entries.clone(), exports });
    }
    functions
}

impl FunctionFacts {
    fn include_as(&mut self, other: &Self, translated: impl Fn(&Witness) -> Witness) {
        self.reached.extend(&other.reached);
        self.branches.extend(&other.branches);
        for (&instruction, accesses) in &other.accesses {
            accesses.iter().for_each(|access| include(self.accesses.entry(instruction).or_default(), access));
        }
        for (&op, &part) in &other.values {
            self.values.entry(op).and_modify(|old| *old = old.join(part)).or_insert(part);
        }
        for (&instruction, terms) in &other.latencies {
            let known = self.latencies.entry(instruction).or_insert_with(|| terms.clone());
            known.iter_mut().zip(terms).for_each(|(old, new)| *old = old.join(*new));
        }
        for (&instruction, compare) in &other.compares {
            self.compares
                .entry(instruction)
                .and_modify(|old| old.1 = old.1.join(compare.1))
                .or_insert_with(|| compare.clone());
        }
        for (&key, witness) in &other.witnesses {
            let witness = translated(witness);
            let known = self.witnesses.entry(key).or_insert_with(|| witness.clone());
            known.entry_points.extend(witness.entry_points);
            known.exports.extend(witness.exports);
        }
    }
}

pub fn combine(library: &Library, runs: &[&Run]) -> Sensitivity {
    let mut found = Sensitivity::default();
    let mut assumptions = BTreeMap::<Assumption, BTreeSet<(Address, Address)>>::new();
    let mut boundaries = BTreeMap::<&(Address, Address, Option<String>), bool>::new();
    for run in runs {
        for (&function, facts) in &run.functions {
            found.functions.entry(function).or_default().include_as(facts, Witness::clone);
        }
        for (&function, reason) in &run.unknown {
            found.unknown.entry(function).or_insert_with(|| reason.clone());
        }
        found.trees.extend(run.tree.clone());
        found.entries.extend(&run.entries);
        found.found_via.extend(run.found_via.clone());
        found.unfinished.extend(run.entries.iter().filter(|_| !run.unknown.is_empty()));
        found.unfinished.extend(run.functions.keys().filter(|_| run.is_spent));
        run.assumptions
            .iter()
            .for_each(|(assumption, sites)| assumptions.entry(*assumption).or_default().extend(sites));
        run.boundaries.iter().for_each(|(call, crosses)| *boundaries.entry(call).or_default() |= crosses);
    }
    found.assumptions =
        [MEMORY_SAFETY, STATED_SECRETS, NO_OVERLAP, FIXED_TIME].iter().map(Assumption::stated).collect();
    found.assumptions.extend(assumptions.iter().map(|(assumption, sites)| stated_at(library, assumption, sites)));
    for (&(function, call, import), &crosses) in &boundaries {
        let callee = import.as_deref().unwrap_or("a function that the application supplies");
        let (caller, crossing) =
            (library.name(*function), if crosses { "a secret crosses" } else { "no secret crosses" });
        found.assumptions.push(BOUNDARY.stated_with(&format!("{caller} calls {callee} at {call:#x}; {crossing}")));
        if let Some(import) = import.as_ref().filter(|_| crosses) {
            found.secrets_into_imports.entry(import.clone()).or_default().insert(*call);
        }
    }
    found
}

/// One site for each function, up to a few.
fn stated_at(library: &Library, assumption: &Assumption, sites: &BTreeSet<(Address, Address)>) -> String {
    let mut sites: Vec<&(Address, Address)> = sites.iter().collect();
    sites.dedup_by_key(|site| site.0);
    let name = |&&(function, instruction): &&(Address, Address)| match instruction == function
        || instruction >= lifter::listing::FIRST_LABEL
    {
        true => library.name(function),
        false => format!("{} at {instruction:#x}", library.name(function)),
    };
    let mut names: Vec<String> = sites.iter().take(MOST_SITES).map(name).collect();
    names.extend((sites.len() > MOST_SITES).then(|| format!("and {} more functions", sites.len() - MOST_SITES)));
    if names.is_empty() { assumption.stated() } else { assumption.stated_with(&names.join(", ")) }
}
