//! Analyses each policy function, in parallel and each on its own, so that the number of threads changes nothing.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lifter::{Address, Library, work};
use rayon::prelude::*;

use super::application::Application;
use super::application::globals::GlobalSecret;
use super::application::links::Links;
use super::application::peers::Peers;
use super::application::scenarios::scenarios;
use super::domain::memory::Extent;
use super::explanations::collect::{Run, combine};
use super::facts::Sensitivity;
use super::interpreter::record::Record;
use super::interpreter::walk::compacted;
use super::interpreter::{Interpreter, Refinement};
use super::{Detail, Settings, Subject};
use crate::policy::{FunctionPolicy, Policy};

const MOST_METHODS: usize = 6;
const MOST_SELF_TESTS: usize = 32;
/// Once this many functions have spent their budget, those in later batches get a tenth of it.
const FEW_SPENT: usize = 2;
const SHORT_RUN: u64 = 100_000;
/// Public-key code with more is not constant-time by design, and a second run would only confirm that.
const MANY_FINDINGS: usize = 200;
const BATCH: usize = 16;
const MOST_ROUNDS: usize = 8;

/// By policy function, its result. They are kept over the edits of one library, under one policy.
#[derive(Clone, Default)]
pub struct Runs(BTreeMap<String, Arc<Run>>);

impl Runs {
    /// The policy functions for which both have the very same result.
    pub fn shared_with(&self, other: &Self) -> BTreeSet<String> {
        let is_shared =
            |(name, run): &(&String, &Arc<Run>)| other.0.get(*name).is_some_and(|theirs| Arc::ptr_eq(run, theirs));
        self.0.iter().filter(is_shared).map(|(name, _)| name.clone()).collect()
    }
}

/// `only` restricts it to the policy functions at those addresses, and to those with `via` that run after one of them.
///
/// Those of `earlier` that ran no code that has been edited since are not analysed again.
pub fn trace_secrets<'a>(
    library: &'a Library,
    policy: &'a Policy,
    settings: Settings,
    only: Option<&BTreeSet<Address>>,
    earlier: &Runs,
) -> (Sensitivity, Runs) {
    let subject = Subject::new(library, policy, settings);
    let is_listed = |function: &FunctionPolicy| {
        only.is_none_or(|only| function.addresses.iter().any(|address| only.contains(address)))
    };
    let is_wanted = |function: &&FunctionPolicy| {
        is_listed(function) || (function.via.is_some() && policy.earlier(function).into_iter().any(is_listed))
    };
    let wanted: Vec<&FunctionPolicy> = policy.functions.values().filter(is_wanted).collect();
    let mut runs = earlier.0.clone();
    runs.retain(|_, run| run.is_current(library, settings));
    let (mut needed, mut methods) = (wanted.clone(), BTreeMap::<&String, BTreeSet<Address>>::new());
    let links = OnceCell::new();
    for round in 0..=MOST_ROUNDS {
        let mut left: BTreeSet<GlobalSecret> =
            runs.values().chain(earlier.0.values()).flat_map(|run| run.left_in_globals.iter().cloned()).collect();
        let linked = left.iter().flat_map(|secret| links.get_or_init(|| Links::of_library(&subject)).spread(secret));
        left.extend(linked.collect::<Vec<_>>());
        let stale = |&function: &&'a FunctionPolicy| {
            let run = runs.get(&function.name);
            let uncalled =
                run.map(|run| uncalled_methods(policy, function, run, &runs)).filter(|uncalled| !uncalled.is_empty());
            let globals = unseen_globals(policy, function, run, &left);
            let globals = globals.or_else(|| uncalled.as_ref().and(run).map(|run| run.given_globals.clone()))?;
            methods.entry(&function.name).or_default().extend(uncalled.into_iter().flatten());
            Some((function, globals))
        };
        let stale: Vec<(&FunctionPolicy, BTreeSet<GlobalSecret>)> = needed.iter().filter_map(stale).collect();
        if stale.is_empty() {
            let unread = unread_functions(&subject, &runs, &needed);
            if unread.is_empty() {
                break;
            }
            needed.extend(unread);
            continue;
        }
        work::begin("tracing secrets", stale.len());
        let analyse = |(function, globals): &(&FunctionPolicy, BTreeSet<GlobalSecret>), budget: u64| {
            let mut run = work::in_function(function.addresses.first().copied().unwrap_or(0), || {
                let uncalled_methods = methods[&function.name].clone();
                analyse(
                    &subject,
                    function,
                    globals,
                    Refinement { budget: Some(budget), uncalled_methods, ..Refinement::default() },
                )
            });
            if round == MOST_ROUNDS {
                run.give_up("the secrets that the policy's functions leave in globals do not settle".to_owned());
            }
            (function.name.clone(), Arc::new(run))
        };
        for batch in stale.chunks(BATCH) {
            let spent = runs.values().filter(|run| run.is_spent).count();
            let budget = settings.budget / if spent < FEW_SPENT { 1 } else { 10 };
            let batch: Vec<_> = batch
                .iter()
                .map(|(function, globals)| (*function, globals | &generator_state(&subject, function, &runs)))
                .collect();
            runs.par_extend(batch.par_iter().with_max_len(1).map(|stale| analyse(stale, budget)));
        }
    }
    run_beside_peers(&subject, &wanted, &methods, &mut runs);
    let chosen: Vec<&Run> = wanted.iter().filter_map(|function| runs.get(&function.name)).map(|run| &**run).collect();
    (combine(library, &chosen), Runs(runs))
}

fn run_beside_peers(
    subject: &Subject,
    wanted: &[&FunctionPolicy],
    methods: &BTreeMap<&String, BTreeSet<Address>>,
    runs: &mut BTreeMap<String, Arc<Run>>,
) {
    let Some((peers, concerned)) = Peers::find(subject, runs) else { return };
    let (peers, budget) = (Arc::new(peers), Some(subject.settings.budget / 10));
    let again = |function: &&FunctionPolicy| {
        let run = runs.get(&function.name).filter(|run| !run.is_spent && run.peers.as_ref() != Some(&peers))?;
        let uncalled_methods = methods.get(&function.name).cloned().unwrap_or_default();
        let plain = Refinement { peers: Some(peers.clone()), budget, uncalled_methods, ..Refinement::default() };
        let wider = work::in_function(function.addresses.first().copied().unwrap_or(0), || {
            analyse(subject, function, &run.given_globals, plain)
        });
        Some((function.name.clone(), Arc::new(run.with_peers(wider, peers.clone()))))
    };
    let wider: Vec<_> =
        wanted.par_iter().filter(|function| concerned.contains(&function.name)).filter_map(again).collect();
    runs.extend(wider);
}

/// The functions that a run has left to later policy functions, and that none of those has called.
fn uncalled_methods(
    policy: &Policy,
    function: &FunctionPolicy,
    run: &Run,
    runs: &BTreeMap<String, Arc<Run>>,
) -> BTreeSet<Address> {
    let later = || policy.followers(function).filter_map(|later| runs.get(&later.name));
    run.methods_left.iter().copied().filter(|&method| !later().any(|later| later.has_entered(method))).collect()
}

/// Even public random bytes come from the generator whose state other functions have left secret. Starting from that
/// saves a second run.
fn generator_state(
    subject: &Subject,
    function: &FunctionPolicy,
    runs: &BTreeMap<String, Arc<Run>>,
) -> BTreeSet<GlobalSecret> {
    let only_draws = |name: &String| subject.policy.functions[name].secret.is_empty() && function.public_random;
    runs.iter().filter(|(name, _)| only_draws(name)).flat_map(|(_, run)| run.left_in_globals.iter().cloned()).collect()
}

/// The secrets in globals to analyse a function with, unless its result allows for all that it may read.
fn unseen_globals(
    policy: &Policy,
    function: &FunctionPolicy,
    run: Option<&Arc<Run>>,
    left: &BTreeSet<GlobalSecret>,
) -> Option<BTreeSet<GlobalSecret>> {
    let Some(run) = run else { return Some(BTreeSet::new()) };
    (!run.is_spent).then_some(())?;
    let own: Vec<&str> =
        policy.earlier(function).into_iter().chain([function]).map(|other| other.name.as_str()).collect();
    let is_read = |secret: &&GlobalSecret| run.global_reads.iter().any(|read| read.overlaps(&secret.extent));
    let left_itself =
        compacted(run.left_in_globals.iter().filter(|own| !own.is_behind).map(|own| own.extent).collect());
    let is_seen = |secret: &GlobalSecret| {
        let covers = |known: &GlobalSecret| {
            let (wide, narrow) = (known.extent, secret.extent);
            (wide.object, known.is_behind) == (narrow.object, secret.is_behind)
                && known.is_foreign <= secret.is_foreign
                && known.is_linked() <= secret.is_linked()
                && wide.start <= narrow.start
                && narrow.end <= wide.end
        };
        // It has been called again on what it left itself.
        let is_own = |own: &Extent| {
            own.object == secret.extent.object && own.start <= secret.extent.start && secret.extent.end <= own.end
        };
        run.given_globals.iter().any(covers) || (!secret.is_behind && left_itself.iter().any(is_own))
    };
    let mut given = run.given_globals.clone();
    let unseen = left
        .iter()
        .filter(|secret| !own.contains(&secret.function.as_str()))
        .filter(is_read)
        .filter(|secret| !is_seen(secret));
    given.extend(unseen.cloned());
    (given.len() > run.given_globals.len()).then_some(given)
}

/// Policy functions that were not asked for, but may write a variable that one of those reads.
fn unread_functions<'a>(
    subject: &Subject<'a>,
    runs: &BTreeMap<String, Arc<Run>>,
    needed: &[&FunctionPolicy],
) -> Vec<&'a FunctionPolicy> {
    let others: Vec<&FunctionPolicy> = subject
        .policy
        .functions
        .values()
        .filter(|function| needed.iter().all(|other| other.name != function.name))
        .collect();
    let reads = || needed.iter().filter_map(|function| runs.get(&function.name)).flat_map(|run| &run.global_reads);
    if others.is_empty() || reads().next().is_none() {
        return vec![];
    }
    let (library, points_to) = (subject.library, subject.library.points_to());
    // A variable whose address never leaves the code that names it is written only there.
    let is_open = reads().any(|read| {
        read.object != super::domain::objects::ObjectId::DATA
            || read.end - read.start > 64
            || points_to.has_escaped(read.start as u64)
    });
    let is_written_by = |function: &Address| {
        library.functions[function].instructions().any(|instruction| {
            let writes =
                || instruction.shape.decoded.op0_kind() == iced_x86::OpKind::Memory && !instruction.shape.is_call();
            let is_near = |target: Address| reads().any(|read| (read.start - 64..read.end).contains(&(target as i64)));
            instruction
                .reference
                .is_some_and(|target| target as i64 >= subject.statics.variables_from && is_near(target) && writes())
        })
    };
    let writers: BTreeSet<Address> =
        if is_open { BTreeSet::new() } else { library.functions.keys().copied().filter(is_written_by).collect() };
    let may_write = |function: &&FunctionPolicy| {
        let known = function.addresses.iter().copied().filter(|address| library.functions.contains_key(address));
        is_open || function.via.is_some() || !library.call_graph().reachable(known).is_disjoint(&writers)
    };
    others.into_iter().filter(may_write).collect()
}

/// A first, quick run decides most functions. One with findings runs again with more care, and in detail for repairs.
fn analyse(subject: &Subject, function: &FunctionPolicy, globals: &BTreeSet<GlobalSecret>, plain: Refinement) -> Run {
    let (detail, budget) = (subject.settings.detail, plain.budget.unwrap_or(subject.settings.budget));
    let (first, refinement) = attempt(
        subject,
        function,
        globals,
        Refinement { is_first: true, ..plain.clone() },
        detail == Detail::Everywhere,
    );
    let may_improve = (!refinement.split.is_empty() || !refinement.tables.is_empty())
        && (!first.only_has_lookups(subject) || (!refinement.tables.is_empty() && first.steps < SHORT_RUN))
        && first.steps < subject.settings.budget / 2;
    // A loop that does not settle may do so once a count is no longer taken for a secret.
    let is_cheap = may_improve && first.steps < subject.settings.budget / 4;
    let is_beyond_repair = function.public_key && first.count_findings(subject) > MANY_FINDINGS;
    if (first.is_spent && !is_cheap)
        || (is_beyond_repair && !first.is_spent)
        || !first.has_findings(subject)
        || !(may_improve || detail == Detail::WhereSecretsLeak)
    {
        return first;
    }
    // The careful runs share one allowance, which is larger if there is no result to fall back on.
    let mut left = if first.is_spent {
        budget.saturating_sub(first.steps)
    } else {
        (budget / 3).max(first.steps + first.steps / 2)
    };
    for narrower in narrower_refinements(subject, &first, &refinement) {
        let (run, _) = attempt(
            subject,
            function,
            globals,
            Refinement { budget: Some(left / 2), ..narrower },
            detail == Detail::Everywhere,
        );
        if !run.has_findings(subject) {
            return run;
        }
        left = left.saturating_sub(run.steps);
    }
    let (second, _) =
        attempt(subject, function, globals, Refinement { budget: Some(left), ..refinement }, detail != Detail::Nowhere);
    // A check stops at the first run unless that may improve, so the repair must close all that the first run finds.
    let mut run = match (!second.is_spent && (may_improve || second.has_each_finding_of(&first, subject)), detail) {
        (true, _) => second,
        (false, Detail::WhereSecretsLeak) => attempt(subject, function, globals, plain, true).0,
        (false, _) => return first,
    };
    // A run in detail uses no summaries, and may know less for that.
    if detail != Detail::Nowhere {
        run.keep_findings_of(&first);
    }
    run
}

/// Every combination of tables, with paths kept apart, takes many times the first run. Part of that is mostly enough.
fn narrower_refinements(subject: &Subject, first: &Run, all: &Refinement) -> Vec<Refinement> {
    if first.steps > subject.settings.budget / 8 || all.tables.is_empty() || first.only_has_lookups(subject) {
        return vec![];
    }
    let (library, leaking) = (subject.library, first.leaking_functions(subject));
    let runs_a_finding = |table: &Address| {
        let cells =
            (*table..).step_by(8).map_while(|cell| library.image.relocations.get(&cell)?.target).take(MOST_METHODS);
        let methods = cells.filter(|target| library.functions.contains_key(target));
        !library.call_graph().reachable(methods).is_disjoint(&leaking)
    };
    let mut tables = all.tables.clone();
    tables.retain(|_, choices| choices.iter().flatten().any(runs_a_finding));
    let mut found = vec![];
    if !tables.is_empty() && !all.split.is_empty() {
        found.push(Refinement { tables: tables.clone(), split: BTreeSet::new(), ..all.clone() });
    }
    if tables.len() < all.tables.len() && !(tables.is_empty() && all.split.is_empty()) {
        found.push(Refinement { tables, ..all.clone() });
    }
    found
}

fn attempt(
    subject: &Subject,
    function: &FunctionPolicy,
    globals: &BTreeSet<GlobalSecret>,
    refinement: Refinement,
    in_detail: bool,
) -> (Run, Refinement) {
    let function = &subject.policy.functions[&function.name];
    let scenarios = scenarios(subject.policy, function, &refinement);
    let has_secret = subject.policy.earlier(function).into_iter().chain([function]).any(|one| !one.secret.is_empty());
    let mut given = refinement.clone();
    let mut interpreter = Interpreter::new(subject, refinement, Record { in_detail, ..Record::default() });
    interpreter.self_tests.known =
        (has_secret && given.self_tests.len() < MOST_SELF_TESTS).then(|| given.self_tests.clone());
    let mut application = Application::new(&mut interpreter, function);
    let is_spent =
        scenarios.is_none_or(|all| all.into_iter().any(|scenario| application.run(scenario, globals).is_err()));
    let Application { entries, mistake, left_in_globals, methods_left, sharing, .. } = application;
    if let Some(found) = interpreter.self_tests.found {
        given.self_tests.insert(found);
        return attempt(subject, function, globals, given, in_detail);
    }
    interpreter.record.refinement.self_tests = given.self_tests;
    interpreter.record.refinement.uncalled_methods = given.uncalled_methods;
    interpreter.record.refinement.peers = given.peers;
    let refinement = std::mem::take(&mut interpreter.record.refinement);
    let overspent = interpreter.why_spent();
    let mut run = Run::new(interpreter, function, entries);
    (run.is_spent, run.left_in_globals, run.given_globals) = (is_spent, left_in_globals, globals.clone());
    (run.methods_left, run.sharing) = (methods_left, sharing);
    if let Some(reason) = if is_spent { Some(overspent) } else { mistake } {
        run.give_up(reason);
    }
    (run, refinement)
}
