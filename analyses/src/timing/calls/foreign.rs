//! Code that we cannot see: an import with no model, or a function of the application.
//!
//! All that it is given escapes. Once it has had a secret, it may hand that back in its result or behind any pointer.
//! Whether it leaks we cannot say, so each such call is reported.

use lifter::Address;
use lifter::x86::registers::{ARGUMENTS, Location, RAX, RDX, X87, ZMM0};
use smallvec::smallvec;

use super::{Arguments, Callee};
use crate::assumptions::timing::CALLBACKS;
use crate::libc;
use crate::timing::domain::contents::{Inherited, Merge, Segment};
use crate::timing::domain::memory::{Extent, Reach};
use crate::timing::domain::number::Number;
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::pointers::{Certainty, Provenance};
use crate::timing::domain::word::{Widening, Word};
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::{Space, UNBOUNDED};
use crate::timing::interpreter::{BudgetSpent, Interpreter, Lanes, Site, State};

const MOST_CALLBACK_ROUNDS: u32 = 12;
/// They read into a list of buffers.
const SCATTERING: [&str; 3] = ["readv", "preadv", "preadv64"];

impl Interpreter<'_> {
    pub(super) fn reach_of(&mut self, words: &[Word], state: &State) -> Reach {
        let words: Vec<Word> = words.iter().map(|word| self.domain.refined(word, &state.known)).collect();
        let places = words.iter().flat_map(|word| self.domain.sets.places(&word.provenance));
        let roots = places.filter_map(|place| self.extent_behind(place, true)).collect();
        let mut reach = state.memory.reach(&self.domain, roots, |place| self.extent_behind(place, true));
        self.steps += 4 * reach.extents.len() as u64 + reach.pointers.len() as u64;
        self.keep_reach_to_sketch(&reach.extents, false);
        reach.secrecy =
            words.iter().find_map(|word| word.secrecy().filter(|_| !word.is_public_pointer)).or(reach.secrecy);
        if reach.escaped || words.iter().any(|word| self.domain.sets[word.provenance.set].escaped) {
            reach.secrecy = reach.secrecy.or(self.escaped_reach(&state.memory, true).secrecy);
        }
        reach
    }

    /// The trail of a secret among these words, or in anything that they lead to.
    pub fn secrecy_in_reach(&mut self, words: &[Word], state: &State) -> Option<Trail> {
        self.reach_of(words, state).secrecy
    }

    pub fn global_secrecy(&mut self, state: &State) -> Option<Trail> {
        let globals = [ObjectId::DATA, ObjectId::THREAD].map(Extent::whole);
        state.memory.reach(&self.domain, globals.to_vec(), |place| self.extent_behind(place, true)).secrecy
    }

    /// The same, but for what only code outside the library holds. Each call that gave it a secret is reported.
    pub fn holds_global_secret(&self, state: &State) -> bool {
        self.leads_to_own_secret([ObjectId::DATA, ObjectId::THREAD].map(Extent::whole).to_vec(), state)
    }

    pub(super) fn leads_to_own_secret(&self, variables: Vec<Extent>, state: &State) -> bool {
        let reach = state.memory.reach(&self.domain, variables, |place| self.extent_behind(place, true));
        let is_secret =
            |bytes: &Extent| state.memory.get(&self.domain, bytes.object).secrecy(bytes.start, bytes.end).is_some();
        reach.extents.iter().any(|bytes| !self.is_foreign(bytes.object) && is_secret(bytes))
    }

    pub fn is_foreign(&self, object: ObjectId) -> bool {
        let is_global = |holder: &ObjectId| [ObjectId::DATA, ObjectId::THREAD].contains(holder);
        let holders = std::iter::successors(Some(object), |&child| Some(self.domain[child].parent?.1));
        let is_behind_foreign =
            holders.take_while(|holder| !is_global(holder)).any(|holder| self.domain[holder].is_foreign);
        object == ObjectId::OUTSIDE || (is_behind_foreign && !self.domain[object].is_real)
    }

    /// All that the words lead to escapes, and may become `byte`.
    pub(super) fn overwrite_reach(&mut self, words: &[Word], byte: Word, state: &mut State) {
        for mut extent in self.reach_of(words, state).extents {
            if let Some(limit) = self
                .limits
                .iter()
                .rev()
                .find(|limit| limit.object == extent.object && (limit.start..limit.end).contains(&extent.start))
            {
                extent.end = limit.end;
            }
            // The library may get the address of a field back, and step from there to the start of its block.
            let is_block = self.domain[extent.object].region.space == Space::Heap;
            self.domain.escape_from(extent.object, if is_block { -UNBOUNDED } else { extent.start });
            self.overwrite(extent, byte, state);
        }
    }

    /// Code that is not followed may have changed any public number among these bytes.
    pub(super) fn forget_numbers(&mut self, Extent { object, start, end }: Extent, state: &mut State) {
        let is_known = |segment: &Segment| {
            let word = &segment.word;
            word.provenance.is_none()
                && !word.is_secret()
                && (word.has_form() || word.number != Number::any(8 * segment.size as u32, false))
        };
        if state.memory.get(&self.domain, object).between(start, end).iter().any(is_known) {
            let inherited = Some(Inherited { object, shift: 0 });
            state.memory.get_mut(&self.domain, object).update(start, end, |segment| {
                if is_known(segment) {
                    *segment = Segment { inherited, ..Segment::bytes(segment.start, segment.end, Word::any(8)) };
                }
            });
        }
    }

    pub(super) fn forget_variables_under(&mut self, function: Address, state: &mut State) {
        self.subject.variables_under(function).iter().for_each(|&bytes| self.forget_numbers(bytes, state));
    }

    /// The application may call the library to set a variable, or change a flag in its own memory.
    pub(super) fn allow_for_application(&mut self, site: Site, state: &mut State) {
        self.assume(CALLBACKS, site);
        self.forget_numbers(Extent::whole(ObjectId::DATA), state);
        for object in state.memory.objects() {
            let is_argument = self.domain[object].region.space == Space::Argument;
            let fields = state.memory.get(&self.domain, object).clone();
            for field in fields.segments().iter().filter(|field| is_argument && !field.word.is_secret()) {
                if self.domain.refined(&field.word, &state.known).number.maybe <= 1 {
                    state.memory.write(
                        &self.domain,
                        object,
                        Segment { word: Word::any(8 * field.size as u32), ..*field },
                    );
                }
            }
        }
    }

    pub(super) fn note_boundary(&mut self, site: Site, name: Option<&str>, crosses: bool) {
        self.fail_trial();
        self.record.uses_secret |= crosses && self.record.is_on;
        *self
            .record
            .boundaries
            .entry((self.function_at(site), site.instruction, name.map(str::to_owned)))
            .or_default() |= crosses;
    }

    pub(super) fn foreign(
        &mut self,
        site: Site,
        name: Option<&str>,
        arguments: &Arguments,
        state: &mut State,
    ) -> Result<Vec<(Location, Lanes)>, BudgetSpent> {
        let reach = self.reach_of(&arguments.set, state);
        let given = reach.secrecy.map(|trail| self.trails.through(trail, site.instruction));
        self.note_boundary(site, name, given.is_some());
        name.inspect(|name| self.inspect_arguments(site, name, arguments, state));
        let reads_device = |name: &str| self.subject.statics.names_random_device && SCATTERING.contains(&name);
        let drawn =
            name.filter(|name| libc::is_random_source(name) || reads_device(name)).and_then(|_| self.randomness());
        let gives_count_or_block = |name: &str| SCATTERING.contains(&name) || name.starts_with("gcry_random_bytes");
        let is_status_public = given.is_none()
            && drawn.is_some()
            && (name.is_some_and(gives_count_or_block) || self.gives_status(site, arguments, state));
        let given = given.or(drawn);
        let remembered = state.memory.get(&self.domain, ObjectId::OUTSIDE).secrecy(-UNBOUNDED, UNBOUNDED);
        let secrecy = given.or(remembered);
        let mut callbacks: Vec<_> = arguments.set.iter().flat_map(|word| self.functions_in(word)).collect();
        let is_function = |address: &i64| self.subject.library.functions.contains_key(&(*address as u64));
        let behind = reach.pointers.iter().filter(|place| place.object == ObjectId::DATA && name.is_some());
        callbacks
            .extend(behind.filter_map(|place| place.offsets.exact()).filter(is_function).map(|address| address as u64));
        callbacks.sort_unstable();
        callbacks.dedup();
        if !callbacks.is_empty()
            && (secrecy.or_else(|| self.global_secrecy(state)).is_some() || self.draws_random(&callbacks))
        {
            let pointers =
                arguments.set.iter().filter(|word| self.functions_in(word).is_empty()).copied().collect::<Vec<_>>();
            let mut any = Word::any_or_secret(64, arguments.set.iter().find_map(Word::secrecy));
            any.provenance = self.domain.mixed(pointers.iter()).with(Certainty::Either);
            any.provenance = if self.domain.sets[any.provenance.set].places.is_empty() {
                Provenance::ESCAPED
            } else {
                any.provenance
            };
            let callbacks: Vec<Callee> = callbacks.into_iter().map(Callee::Function).collect();
            self.call_back(site, &callbacks, &[any; 6], arguments, state)?;
        } else {
            callbacks.into_iter().for_each(|function| self.forget_variables_under(function, state));
        }
        // What it remembers may come back as data, but an address that it was not asked about tells nothing.
        let outside = self.domain.outside();
        let handed_back = |bits| Word {
            provenance: outside,
            is_public_pointer: given.is_none() && secrecy.is_some(),
            ..Word::any_or_secret(bits, secrecy)
        };
        self.overwrite_reach(
            &arguments.set,
            if given.is_some() { Word::any_or_secret(8, given) } else { handed_back(8) },
            state,
        );
        if given.is_some() {
            self.overwrite(Extent::whole(ObjectId::OUTSIDE), Word::any_or_secret(8, given), state);
        }
        let data = Word::any_or_secret(64, given);
        Ok(vec![
            (RAX, smallvec![if is_status_public { Word::any(64) } else { handed_back(64) }]),
            (RDX, smallvec![data]),
            (ZMM0, smallvec![data; 2]),
            (X87, smallvec![data]),
        ])
    }

    /// Outside code calls some of the library's functions, any number of times. Gives what they may return.
    pub(super) fn call_back(
        &mut self,
        site: Site,
        callees: &[Callee],
        words: &[Word],
        outer: &Arguments,
        state: &mut State,
    ) -> Result<Word, BudgetSpent> {
        let registers: Vec<(Location, &[Word])> = ARGUMENTS.into_iter().zip(words.chunks(1)).collect();
        let arguments = Arguments { registers: &registers, stack: outer.stack, set: words.into() };
        let mut result = Word::constant(0);
        for round in 0..MOST_CALLBACK_ROUNDS {
            let Some(outcome) = self.call_any(site, callees, &arguments, state.clone())? else { return Ok(result) };
            let returned =
                outcome.results.iter().find(|result| result.0 == RAX).map_or(Word::any(64), |result| result.1[0]);
            result = self.domain.join(&result, &returned.without_form());
            let how = Widening { round: 4 * round, thresholds: &[] };
            if !state.memory.merge(
                &mut self.domain,
                &outcome.state.memory,
                Merge::Widen(&state.known, &outcome.state.known, how),
            ) {
                return Ok(result);
            }
        }
        Err(BudgetSpent)
    }
}
