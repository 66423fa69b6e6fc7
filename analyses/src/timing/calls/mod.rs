//! Calls: where one may go, and what it does there.
//!
//! A function of the library is interpreted, under its `contracts`. The C library is modelled in `libc`, and any other
//! code is `foreign`. `candidates` are the functions that a pointer of unknown origin may lead to, narrowed by `fields`
//! in a large library. `random` and `threads` model generators and the library's own threads.

mod candidates;
mod contracts;
pub mod dispatch;
pub mod fields;
mod foreign;
mod formats;
mod gmp;
mod libc;
mod random;
mod recursion;
pub mod self_tests;
mod threads;

use lifter::Address;
use lifter::elf::Name;
use lifter::ir::{OpId, Slot};
use lifter::recovery::never_returns;
use lifter::x86::registers::{ARGUMENTS, Location, RAX, RSP};
use smallvec::{SmallVec, smallvec};

use super::domain::contents::Merge;
use super::domain::objects::ObjectId;
use super::domain::pointers::Place;
use super::domain::word::Word;
use super::facts::{Region, Space};
use super::interpreter::program::Demand;
use super::interpreter::walk::{Passed, compacted};
use super::interpreter::{Activation, BudgetSpent, Frame, Interpreter, Lanes, Outcome, Site, State};
use crate::assumptions::timing::FAILURE_HANDLERS;
use crate::findings::LeakKind;
use crate::policy::FunctionPolicy;
pub use libc::ERRNO;
use recursion::DEEPEST;
pub use recursion::Recursion;

/// What a pointer to something other than a function of the library calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Callable {
    Import(Name),
    /// A callback that writes random bytes.
    Random,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Callee {
    Function(Address),
    Outside(Callable),
    Application,
}

/// What a callee is given.
pub struct Arguments<'a> {
    pub registers: &'a Passed<'a>,
    /// Points to the return address.
    pub stack: Word,
    /// For code that we cannot see: the integer arguments, and then the floating-point ones, as far as they are set.
    pub set: SmallVec<[Word; 6]>,
}

impl Arguments<'_> {
    pub fn register(&self, location: Location) -> Word {
        self.registers.iter().find(|entry| entry.0 == location).map_or(Word::any(64), |entry| entry.1[0])
    }

    /// One of the first six.
    pub fn at(&self, position: usize) -> Word {
        self.register(ARGUMENTS[position])
    }
}

pub fn returning(state: State, result: Word) -> Outcome {
    Outcome { state, results: vec![(RAX, smallvec![result])] }
}

impl<'a> Interpreter<'a> {
    /// Gives the results, or None if the call does not return.
    pub(super) fn call(
        &mut self,
        activation: &Activation,
        op: OpId,
        state: &mut State,
    ) -> Result<Option<Vec<(Location, Lanes)>>, BudgetSpent> {
        let (program, site) = (&*activation.program, activation.site(op));
        let (body, call) = (&*program.body, &program.calls[&op]);
        let how = body.call(op).expect("it is a call");
        if how.unwinds {
            return Ok(Some(vec![]));
        }
        self.effects += 1;
        self.spend(24)?;
        let unused = self.beyond_format(activation, op, state);
        let passed = body.passed(op).map(|(location, value)| (location, activation.lanes(value)));
        let registers: SmallVec<[(Location, &[Word]); 24]> =
            passed.filter(|passed| !unused.contains(&passed.0)).collect();
        let is_own_top = how.tail
            && body.passed_in(op, RSP).and_then(|top| body.place(top))
                == Some(Slot { anchor: body.stack_pointer, offset: 0 });
        let link = self.frames.get(&activation.frames[0]).and_then(|frame| frame.link).filter(|_| is_own_top);
        let mut arguments =
            Arguments { registers: &registers, stack: link.unwrap_or(registers[0].1[0]), set: smallvec![] };
        if let (Some(function), false) =
            (call.only_function(), self.stack.len() >= DEEPEST || self.is_running(call.only_function()))
        {
            let set: SmallVec<[Word; 6]> = call.set.iter().map(|&value| *activation.value(value)).collect();
            let depth = self.self_tests.running.len();
            if self.gets_only_constants(site, function, &arguments, &set, state) {
                if let Some(result) = self.skips_self_test(site, function, &set, state) {
                    return Ok(Some(vec![(RAX, smallvec![result])]));
                }
                self.self_tests.running.push((function, self.steps));
            }
            self.is_result_tested = activation.tests_result_of(op);
            let outcome =
                self.enter(Some(site), function, self.subject.contract(function), &arguments, std::mem::take(state))?;
            self.self_tests.running.truncate(depth);
            return Ok(outcome.map(|outcome| {
                *state = outcome.state;
                outcome.results
            }));
        }
        arguments.set = call.set.iter().map(|&value| *activation.value(value)).collect();
        let target = self.domain.refined(activation.value(call.target), &state.known);
        let chooser = target.secrecy().filter(|_| !target.is_public_pointer && !call.is_named());
        if let Some(trail) = chooser {
            self.leak(site, LeakKind::SecretBranch, trail);
        }
        if chooser.is_some() && self.may_start_over() {
            return Err(BudgetSpent);
        }
        let is_tracked = chooser.is_some() && self.tracks_control(site);
        let (callees, logged) = (self.callees(activation, op, &target, &arguments, state), self.log.len());
        self.loggers += is_tracked as u32;
        let is_plain = |function| chooser.is_none() && self.stack.len() < DEEPEST && !self.is_running(Some(function));
        self.is_result_tested =
            matches!(callees[..], [Callee::Function(only)] if is_plain(only)) && activation.tests_result_of(op);
        let outcome = self.call_any(site, &callees, &arguments, state.clone())?;
        self.loggers -= is_tracked as u32;
        let Some(mut outcome) = outcome else { return Ok(None) };
        if let Some(trail) = chooser.filter(|_| is_tracked) {
            for extent in compacted(self.log[logged..].to_vec()) {
                self.taint(&mut outcome.state.memory, extent, trail);
            }
            outcome
                .results
                .iter_mut()
                .flat_map(|result| &mut result.1)
                .for_each(|word| *word = self.domain.tainted(word, trail));
        }
        *state = outcome.state;
        Ok(Some(outcome.results))
    }

    /// A secret in a pointer to a function is mostly a sign that a first, quick run has lost its way. All that it would
    /// go on to call costs much and shows nothing, if there is a more careful run to come.
    fn may_start_over(&self) -> bool {
        let (given, found) = (&self.refinement, &self.record.refinement);
        given.is_first
            && self.steps < self.subject.settings.budget / 4
            && !(found.split.is_empty() && found.tables.is_empty())
    }

    fn is_running(&self, function: Option<Address>) -> bool {
        self.stack.iter().any(|&context| Some(self.contexts[context].function) == function)
    }

    pub fn call_any(
        &mut self,
        site: Site,
        callees: &[Callee],
        arguments: &Arguments,
        state: State,
    ) -> Result<Option<Outcome>, BudgetSpent> {
        if callees.contains(&Callee::Application) {
            self.fail_trial();
            self.spend(1)?;
        }
        let (mut all, mut state) = (None, Some(state));
        for (index, callee) in callees.iter().enumerate() {
            let mut state = if index + 1 == callees.len() { state.take() } else { state.clone() }.unwrap_or_default();
            if !matches!(callee, Callee::Function(_)) && self.record.in_detail {
                self.record.foreign.insert(site);
            }
            let outcome = match callee {
                Callee::Function(function) => self.call_function(site, *function, arguments, state)?,
                Callee::Outside(Callable::Import(name)) if never_returns(name) => {
                    if name.starts_with("__cxa") {
                        self.fail_trial();
                    }
                    self.throw(arguments, &state);
                    None
                }
                Callee::Outside(Callable::Import(name)) => {
                    let results = self.import(site, name, arguments, &mut state)?;
                    self.note_throw(&state.memory);
                    Some(Outcome { state, results })
                }
                Callee::Outside(Callable::Random) => {
                    let result = self.write_random(site, &arguments.set, &mut state);
                    Some(returning(state, result))
                }
                Callee::Application => {
                    let results = self.foreign(site, None, arguments, &mut state)?;
                    self.allow_for_application(site, &mut state);
                    self.note_throw(&state.memory);
                    Some(Outcome { state, results })
                }
            };
            all = self.join_outcomes(all, outcome);
        }
        Ok(all)
    }

    pub fn join_outcomes(&mut self, one: Option<Outcome>, two: Option<Outcome>) -> Option<Outcome> {
        let (mut one, two) = match (one, two) {
            (Some(one), Some(two)) => (one, two),
            (one, two) => return one.or(two),
        };
        let (first, second) = (&one.state.known, &two.state.known);
        one.state.memory.merge(&mut self.domain, &two.state.memory, Merge::Join(first, second));
        let missing = two.results.iter().filter(|theirs| one.results.iter().all(|own| own.0 != theirs.0));
        let missing: Vec<(Location, Lanes)> = missing.map(|(location, _)| (*location, smallvec![])).collect();
        one.results.extend(missing);
        for (location, lanes) in &mut one.results {
            let theirs = two.results.iter().find(|theirs| theirs.0 == *location).map_or(&[][..], |theirs| &theirs.1);
            lanes.resize(lanes.len().max(theirs.len()), Word::any(64));
            for (lane, word) in lanes.iter_mut().enumerate() {
                *word = self.domain.join_paths((word, first), (theirs.get(lane).unwrap_or(&Word::any(64)), second));
            }
        }
        one.state.known = first.join(second, &self.domain.symbols);
        Some(one)
    }

    /// Reporting a failure takes more code than most libraries have of their own, and a pointer in it is soon lost.
    fn skips_failure_handler(&mut self, site: Site, function: Address, arguments: &Arguments, state: &State) -> bool {
        let library = self.subject.library;
        let is_skipped = !library.may_return(function)
            && library.may_return(self.contexts[self.stack[0]].function)
            && self.subject.traits(function).is_failure_handler;
        if is_skipped {
            self.assume(FAILURE_HANDLERS, site);
            self.throw(arguments, state);
        }
        is_skipped
    }

    /// Code that does not return may throw its first argument.
    fn throw(&mut self, arguments: &Arguments, state: &State) {
        let thrown = arguments.at(0).provenance;
        let is_block = |place: &Place| self.domain[place.object].region.space == Space::Heap;
        if self.thrown.is_some() && self.domain.sets.places(&thrown).iter().any(is_block) {
            self.domain.escape(&thrown);
        }
        self.note_throw(&state.memory);
    }

    /// Runs one of the library's functions. With no `site`, the application calls it.
    pub fn enter(
        &mut self,
        site: Option<Site>,
        function: Address,
        contract: Option<&'a FunctionPolicy>,
        arguments: &Arguments,
        mut state: State,
    ) -> Result<Option<Outcome>, BudgetSpent> {
        let is_tested = std::mem::take(&mut self.is_result_tested)
            && contract.is_none_or(|contract| contract.declassify.is_empty());
        if site.is_some_and(|site| self.skips_failure_handler(site, function, arguments, &state)) {
            return Ok(None);
        }
        if site.is_some_and(|site| self.is_bookkeeping(site, function, arguments, &mut state)) {
            return Ok(Some(returning(state, Word { provenance: self.domain.outside(), ..Word::any(64) })));
        }
        let terms = contract.map(|contract| self.begin_contract(contract, arguments, &mut state));
        let mut outcome = site.and_then(|site| self.summarised(site, function, arguments, is_tested, &mut state));
        let in_bulk =
            site.filter(|_| outcome.is_none()).map(|site| self.in_bulk(site, function, arguments, &mut state));
        if let Some(known) = in_bulk.transpose()?.flatten() {
            outcome = known;
        } else if outcome.is_none() {
            let (steps, met) = (self.steps, self.bulk.met);
            let (context, program) = (self.context_for(site, function, contract), self.subject.program(function));
            self.started.push(self.steps);
            self.is_result_tested = is_tested;
            outcome = self.run(program, context, arguments.registers, arguments.stack, state)?;
            self.started.pop();
            self.bulk.note_call(function, self.account_of(site), self.steps - steps, met);
        }
        if let Some(terms) = terms {
            self.end_contract(terms, outcome.as_mut());
        }
        Ok(outcome)
    }

    /// Runs a function apart from any caller, for a summary of it.
    pub fn run_alone(
        &mut self,
        function: Address,
        passed: &Passed,
        tracks_control: bool,
    ) -> Result<Option<Outcome>, BudgetSpent> {
        let stack = self.domain.add_object(Region { alignment: 8, ..Region::named(Space::Frame, "") });
        self.frames.insert(stack, Frame::default());
        self.missing_caller = Some(stack);
        let (stack, context) = (self.domain.pointer_to(stack), self.context_for(None, function, None));
        self.contexts[context].export = "".into();
        self.contexts[context].tracks_control &= tracks_control;
        self.started.push(0);
        self.run(self.subject.program(function), context, passed, stack, State::default())
    }

    /// An integer argument, from a register or the stack.
    pub fn argument(&mut self, arguments: &Arguments, position: usize, state: &mut State) -> Word {
        match position.checked_sub(ARGUMENTS.len()) {
            None => arguments.at(position),
            Some(word) => {
                let address = self.offset(&arguments.stack, 8 * (word as i64 + 1));
                self.load_quietly(&address, 8, Demand::Kept, state)
            }
        }
    }

    /// The library's functions that a word is known to point to.
    pub fn functions_in(&self, word: &Word) -> Vec<Address> {
        let functions = &self.subject.library.functions;
        let places =
            self.domain.sets.places(&word.provenance).into_iter().filter(|place| place.object == ObjectId::DATA);
        let at = |place: Place| match place.offsets.exact() {
            Some(address) => {
                functions.contains_key(&(address as u64)).then_some(address as u64).into_iter().collect::<Vec<_>>()
            }
            None if place.offsets.low < 0 || !self.subject.library.image.is_code(place.offsets.low as u64) => vec![],
            None => self
                .subject
                .statics
                .taken
                .range(place.offsets.low as u64..=place.offsets.high as u64)
                .copied()
                .collect(),
        };
        places.flat_map(at).collect()
    }
}
