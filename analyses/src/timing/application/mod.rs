//! The application's side: calls a policy function with the arguments and memory that the policy describes.
//!
//! The `after` functions run once each, and then they and the function itself run in any order until memory is stable.

mod between_calls;
pub mod globals;
mod initialisation;
pub mod links;
mod methods;
mod order;
pub mod peers;
pub mod scenarios;
mod secrets;

use std::collections::{BTreeMap, BTreeSet};

use lifter::Address;
use lifter::x86::registers::{ARGUMENTS, Location, RAX};

use super::calls::{Arguments, Callable};
use super::domain::constraints::Constraints;
use super::domain::contents::Merge;
use super::domain::memory::{Extent, Memory};
use super::domain::number::Number;
use super::domain::objects::ObjectId;
use super::domain::pointers::{Certainty, Places};
use super::domain::word::{LONGEST, Widening, Word};
use super::facts::{Region, Space};
use super::interpreter::program::Demand;
use super::interpreter::{BudgetSpent, Frame, Interpreter, State};
use crate::assumptions::timing::{CONTEXTS, FIXED_ARGUMENTS, SIZES};
use crate::policy::{Depth, Fixed, FunctionPolicy, Place, RETURN, Size};
use globals::GlobalSecret;
use peers::Sharing;
use scenarios::Scenario;

const MOST_ROUNDS: u32 = 40;
/// Its second call finds what the first left. Each later one would only add another object like that.
const CONSTRUCTOR_ROUNDS: u32 = 2;

pub struct Application<'i, 'a> {
    interpreter: &'i mut Interpreter<'a>,
    target: &'a FunctionPolicy,
    earlier: Vec<&'a FunctionPolicy>,
    scenario: Scenario,
    /// By the function that alone has it, if any, and the argument's name.
    objects: BTreeMap<(Option<&'a str>, &'a str), ObjectId>,
    created: BTreeMap<&'a str, Word>,
    /// By the object of an argument, what stands for those that earlier calls were given.
    older_buffers: BTreeMap<ObjectId, ObjectId>,
    /// Holds the arguments on the stack.
    stack: ObjectId,
    /// The target's code.
    pub entries: BTreeSet<Address>,
    /// What is wrong with the policy.
    pub mistake: Option<String>,
    pub left_in_globals: BTreeSet<GlobalSecret>,
    /// One of those, or one that it was given.
    has_global_secret: bool,
    pub sharing: Sharing,
    /// Those that `run_methods` has left to later policy functions.
    pub methods_left: BTreeSet<Address>,
}

/// What one call leaves behind.
#[derive(Clone)]
struct Left {
    memory: Memory,
    result: Word,
}

impl Left {
    fn without_result(&self) -> Self {
        Self { memory: self.memory.clone(), result: Word::any(64) }
    }
}

impl<'i, 'a> Application<'i, 'a> {
    pub fn new(interpreter: &'i mut Interpreter<'a>, target: &'a FunctionPolicy) -> Self {
        let stack =
            interpreter.domain.add_object(Region { alignment: 16, residue: 8, ..Region::named(Space::Frame, "") });
        interpreter.frames.insert(stack, Frame::default());
        let (earlier, scenario, objects, created, entries, left_in_globals) = Default::default();
        Self {
            interpreter,
            target,
            earlier,
            scenario,
            objects,
            created,
            stack,
            entries,
            mistake: None,
            methods_left: BTreeSet::new(),
            left_in_globals,
            has_global_secret: false,
            sharing: Sharing::default(),
            older_buffers: BTreeMap::new(),
        }
    }

    pub fn run(&mut self, scenario: Scenario, globals: &BTreeSet<GlobalSecret>) -> Result<(), BudgetSpent> {
        self.earlier = self.interpreter.subject.policy.earlier(self.target);
        self.earlier
            .retain(|function| function.name != self.target.name && !scenario.left_out.contains(&function.name));
        (self.scenario, self.created) = (scenario, BTreeMap::new());
        self.note_assumptions();
        let mut memory = self.initial_memory(globals);
        self.interpreter.threads.clear();
        self.run_seeding_initialisers(&mut memory)?;
        self.run_set_up_code(&mut memory)?;
        self.empty_registries(&mut memory)?;
        self.find_kept_random_callbacks();
        memory = self.run_earlier(memory, globals)?;
        let is_handed_a_secret = self.is_handed_a_secret(&memory);
        self.interpreter.record.given_reads.clear();
        // A second object from a constructor is like the first, and would only blur it.
        let repeated = self.earlier.iter().copied().filter(|function| function.creates.is_empty());
        let functions: Vec<&FunctionPolicy> = [self.target].into_iter().chain(repeated).chain(self.peers()).collect();
        let is_alone = self.earlier.is_empty() && self.interpreter.refinement.peers.is_none();
        let (start, mut stable, mut last) = (memory.clone(), 0, None);
        let mut is_spreading = false;
        for turn in 0.. {
            if stable == functions.len() {
                break;
            }
            let (function, round) = (functions[turn % functions.len()], (turn / functions.len()) as u32);
            if round == MOST_ROUNDS {
                return Err(BudgetSpent);
            }
            stable += 1;
            if round >= CONSTRUCTOR_ROUNDS && !function.creates.is_empty() && !is_spreading {
                continue;
            }
            // What it allocates in all later calls is one object, as in a loop.
            let is_repeated = (function.name != self.target.name || round > 0) as u32;
            self.interpreter.settling_loops += is_repeated;
            let left = self.invoke(function, &memory)?;
            self.interpreter.settling_loops -= is_repeated;
            let Some(left) = left else { continue };
            if self.has_mixed_tables(&left) {
                return Err(BudgetSpent);
            }
            let (lasting, nothing) = (self.lasting(left.without_result()), Constraints::default());
            let how = Widening { round: 2 * round, thresholds: &[] };
            let before = memory.clone();
            is_spreading =
                if function.creates.is_empty() { is_spreading } else { self.spreads_secret(&before, &lasting) };
            if memory.merge(&mut self.interpreter.domain, &lasting, Merge::Widen(&nothing, &nothing, how)) {
                stable = (is_alone && !self.would_read_changes(&before, &memory)) as usize;
            }
            last = if function.name == self.target.name { Some(left) } else { last };
        }
        if let Some(left) = &last {
            self.note_sharing(left);
            self.run_methods(&start, left)?;
        }
        self.note_globals(&memory, globals);
        if self.mistake.is_none() {
            self.mistake = self.find_mistake(is_handed_a_secret, last.as_ref());
        }
        Ok(())
    }

    /// Methods from different tables have run on one state, and a stray write has put a secret in the globals. Going on
    /// from there costs much and shows nothing, and the next run takes the tables one at a time.
    fn has_mixed_tables(&mut self, left: &Left) -> bool {
        let (interpreter, state) =
            (&mut *self.interpreter, State { memory: left.memory.clone(), known: Constraints::default() });
        interpreter.refinement.tables.is_empty()
            && interpreter.refinement.split.is_empty()
            && !interpreter.record.refinement.tables.is_empty()
            && !interpreter.record.sinks.is_empty()
            && interpreter.steps < interpreter.subject.settings.budget / 4
            && interpreter.holds_global_secret(&state)
    }

    fn everyone(&self) -> impl Iterator<Item = &'a FunctionPolicy> + '_ {
        [self.target].into_iter().chain(self.earlier.iter().copied())
    }

    fn note_assumptions(&mut self) {
        let fixed: Vec<Address> = self
            .everyone()
            .filter(|function| !function.fixed.is_empty())
            .flat_map(|function| function.addresses.clone())
            .collect();
        let assumptions = &mut self.interpreter.record.assumptions;
        for function in fixed {
            assumptions.entry(FIXED_ARGUMENTS).or_default().insert((function, function));
        }
        if !self.earlier.is_empty() {
            assumptions.entry(CONTEXTS).or_default();
        }
    }

    /// Functions share the object of an argument by using the same name for it.
    fn object(&mut self, function: &'a FunctionPolicy, mut name: &'a str) -> ObjectId {
        let pairs = || function.in_place.iter().filter(|pair| self.scenario.in_place.contains(pair));
        let partners = |own: &'a str| {
            let with_own = pairs().filter(move |pair| pair.0 == own || pair.1 == own);
            with_own.flat_map(|pair| [pair.0.as_str(), pair.1.as_str()])
        };
        let same = lifter::graphs::postorder([name], partners);
        name = pairs().map(|pair| pair.0.as_str()).find(|first| same.contains(first)).unwrap_or(name);
        let mut users: Vec<&FunctionPolicy> = self.everyone().filter(|other| other.position(name).is_some()).collect();
        let is_peer = users.iter().all(|user| user.name != function.name);
        if is_peer {
            users = vec![function];
        }
        let is_private = !self.is_kept_in_global(name)
            && users.len() < 2
            && (is_peer || (function.name != self.target.name && !function.after.contains(&function.name)));
        let key = (is_private.then_some(function.name.as_str()), name);
        *self.objects.entry(key).or_insert_with(|| {
            let stated = |user: &&FunctionPolicy| match &user.sizes.iter().find(|size| user.args[size.0] == name)?.1[..]
            {
                [(bytes, lengths)] if lengths.is_empty() => Some(*bytes as i64),
                _ => None,
            };
            let object = self.interpreter.domain.add_given_object(Region {
                size: users.iter().find_map(stated),
                ..Region::named(Space::Argument, name)
            });
            self.interpreter.domain[object].is_real = users.iter().any(|user| user.points_with(name));
            object
        })
    }

    fn argument(&mut self, function: &'a FunctionPolicy, position: usize) -> Word {
        let name = function.args[position].as_str();
        let is_named =
            |places: &[Place]| places.iter().any(|place| place.argument == name && place.depth == Depth::Value);
        if let Some((_, fixed)) = function.fixed.iter().find(|fixed| fixed.0 == name) {
            return match *fixed {
                Fixed::Number(first) => Word::constant(
                    *self.scenario.numbers.get(&(function.name.clone(), name.to_owned())).unwrap_or(&first),
                ),
                Fixed::Address(address) => self.interpreter.domain.library_address(address),
            };
        }
        if is_named(&function.secret) && !is_named(&function.public) {
            return Word::secret(64, self.source(function, name));
        }
        if function.is_length(position) {
            return Number::between(64, (0, LONGEST - 1), false).into();
        }
        if let Some(created) = self.created.get(name) {
            return self.interpreter.domain.named(*created);
        }
        let object = self.object(function, name);
        if function.random.iter().any(|callback| callback == name) {
            self.interpreter.callables.insert(object, Callable::Random);
            return Word { number: Number::NOT_NULL, ..self.interpreter.domain.pointer_to(object) };
        } else if !self.everyone().chain([function]).any(|user| user.points_with(name)) {
            let is_number = function.numbers.iter().any(|number| number == name);
            return if is_number { Word::any(64) } else { self.interpreter.domain.perhaps_pointer_to(object) };
        }
        let pointer = self.interpreter.domain.pointer_to(object);
        let has_bytes = |size: &Size| size.iter().any(|(bytes, lengths)| *bytes > 0 && lengths.is_empty());
        if !function.sizes.iter().any(|(at, size)| *at == position && has_bytes(size)) {
            return pointer;
        }
        self.interpreter.record.assumptions.entry(SIZES).or_default();
        Word { number: Number::NOT_NULL, ..pointer }
    }

    /// The pointer that a name stands for among the functions that ran so far.
    fn pointer_named(&mut self, name: &'a str) -> Option<Word> {
        let user = self.everyone().find_map(|user| Some((user, user.position(name)?)));
        self.created.get(name).copied().or_else(|| user.map(|(user, position)| self.argument(user, position)))
    }

    fn stored_at(&mut self, pointer: &Word, place: &Place, memory: &Memory) -> Word {
        let address = self.interpreter.offset(pointer, place.span.map_or(0, |span| span.0));
        self.interpreter.load_quietly(
            &address,
            8,
            Demand::Kept,
            &mut State { memory: memory.clone(), known: Constraints::default() },
        )
    }

    fn code_of(&mut self, function: &'a FunctionPolicy, memory: &Memory) -> Vec<Address> {
        let Some(via) = &function.via else { return self.interpreter.subject.implementations(function) };
        let method = self.pointer_named(&via.argument).map(|holder| self.stored_at(&holder, via, memory));
        let found = method.map_or(vec![], |method| self.interpreter.functions_in(&method));
        if found.is_empty() {
            self.mistake = Some(format!(
                "the policy finds {} via {via}, but its `after` functions leave no function there",
                function.name
            ));
        }
        found
    }

    /// None if it does not return.
    fn invoke(&mut self, function: &'a FunctionPolicy, memory: &Memory) -> Result<Option<Left>, BudgetSpent> {
        let words: Vec<Word> = (0..function.args.len()).map(|position| self.argument(function, position)).collect();
        let code = self.code_of(function, memory);
        let mut state = State { memory: memory.clone(), known: Constraints::default() };
        self.mark_places(function, &words, &mut state);
        self.interpreter.record.is_on = function.name == self.target.name;
        if self.interpreter.record.is_on {
            self.entries.extend(&code);
        }
        self.call(&code, Some(function), &words, state)
    }

    fn call(
        &mut self,
        code: &[Address],
        contract: Option<&'a FunctionPolicy>,
        words: &[Word],
        mut state: State,
    ) -> Result<Option<Left>, BudgetSpent> {
        let interpreter = &mut *self.interpreter;
        let words: Vec<Word> =
            words.iter().map(|word| if word.is_secret() { *word } else { interpreter.domain.named(*word) }).collect();
        let stack = interpreter.domain.pointer_to(self.stack);
        for (word, index) in words.iter().skip(ARGUMENTS.len()).zip(1..) {
            let address = interpreter.offset(&stack, 8 * index);
            interpreter.store_quietly(&address, *word, &mut state);
        }
        let registers: Vec<(Location, &[Word])> = ARGUMENTS.into_iter().zip(words.chunks(1)).collect();
        let arguments = Arguments { registers: &registers, stack, set: words[..].into() };
        let mut all = None;
        for &address in code {
            let program = interpreter.subject.program(address);
            let is_used = |(position, word): (usize, &Word)| {
                word.is_secret() && ARGUMENTS.get(position).is_none_or(|&register| program.needs(register))
            };
            interpreter.record.uses_secret |= interpreter.record.is_on && words.iter().enumerate().any(is_used);
            let mut outcome = interpreter.enter(None, address, contract, &arguments, state.clone())?;
            if let Some(outcome) = outcome.as_mut().filter(|_| !interpreter.has_joined_threads) {
                let context = interpreter.context_for(None, address, contract);
                interpreter.run_threads_after(context, &arguments, &mut outcome.state)?;
            }
            if std::mem::take(&mut interpreter.has_joined_threads) {
                interpreter.threads.clear();
            }
            all = interpreter.join_outcomes(all, outcome);
        }
        Ok(all.map(|mut outcome| {
            let result =
                outcome.results.iter().find(|result| result.0 == RAX).map_or(Word::any(64), |result| result.1[0]);
            let result = interpreter.domain.refined(&result, &outcome.state.known).without_form();
            outcome.state.memory.remove(self.stack);
            for object in outcome.state.memory.objects() {
                let contents = outcome.state.memory.get(&interpreter.domain, object);
                if contents.segments().iter().any(|segment| segment.word.has_form()) {
                    let mut contents = (**contents).clone();
                    let whole = Extent::whole(object);
                    contents.update(whole.start, whole.end, |segment| {
                        segment.word = interpreter.domain.refined(&segment.word, &outcome.state.known).without_form()
                    });
                    *outcome.state.memory.get_mut(&interpreter.domain, object) = contents;
                }
            }
            Left { memory: outcome.state.memory, result }
        }))
    }

    /// Says whether it surely made each object, rather than finding it.
    fn bind_created(&mut self, function: &'a FunctionPolicy, left: &Left) -> bool {
        let mut are_new = true;
        for (name, place) in &function.creates {
            let holder = if place.argument == RETURN {
                Some(left.result)
            } else {
                function.position(&place.argument).map(|position| self.argument(function, position))
            };
            let word = holder
                .map(|holder| if place.span.is_some() { self.stored_at(&holder, place, &left.memory) } else { holder });
            let domain = &mut self.interpreter.domain;
            let all = word.map_or(Places::new(), |word| domain.sets.places(&word.provenance));
            // A call that failed leaves what was there before, and the application does not go on with that.
            let holders = holder.map_or(Places::new(), |holder| domain.sets.places(&holder.provenance));
            let was_there = |object: ObjectId| {
                let is_holder = |parent: ObjectId| holders.iter().any(|holder| holder.object == parent);
                let is_field =
                    |(offset, parent)| place.span.is_some_and(|span| offset == Some(span.0)) && is_holder(parent);
                domain[object].parent.is_some_and(is_field)
            };
            let own: Places = all.iter().copied().filter(|place| !was_there(place.object)).collect();
            are_new &= !own.is_empty() && own.iter().all(|place| domain[place.object].parent.is_none());
            let Some(word) = word.filter(|_| !own.is_empty()) else {
                self.mistake = Some(format!(
                    "the policy says that {} creates {name}, but it leaves no pointer in {place}",
                    function.name
                ));
                continue;
            };
            let is_stray =
                domain.sets[word.provenance.set].escaped || own.iter().any(|place| place.object == ObjectId::OUTSIDE);
            let provenance = domain.provenance_of(own, is_stray, Certainty::Pointer);
            self.created
                .insert(name, Word { provenance, ..word.number.with_secret(0).join(&Number::constant(0)).into() });
        }
        are_new
    }
}
