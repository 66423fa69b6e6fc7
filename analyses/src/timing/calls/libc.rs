//! What the C library's functions do with secrets, derived from their models.

use lifter::ir::OpId;
use lifter::recovery::TLS_DESCRIPTOR;
use lifter::x86::registers::{self, ARGUMENTS, Location, RAX};
use smallvec::{SmallVec, smallvec};

use super::threads::SYNCHRONISING;
use super::{Arguments, Callable, Callee};
use crate::findings::LeakKind;
use crate::libc::{self, Alignment, Allocation, Argument, Contents, Effect, Extent, Model, Returned};
use crate::timing::domain::arithmetic::Binary;
use crate::timing::domain::memory;
use crate::timing::domain::number::Number;
use crate::timing::domain::objects::{ObjectId, PAGE};
use crate::timing::domain::pointers::{Certainty, Offsets, Place};
use crate::timing::domain::word::{LONGEST, Word};
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::{Region, Space, Term, UNBOUNDED};
use crate::timing::interpreter::access::Length;
use crate::timing::interpreter::program::Demand;
use crate::timing::interpreter::{Activation, BudgetSpent, Interpreter, Lanes, Site, State};

/// Where thread-local things are taken to lie, from the fs base. The real offsets are negative.
pub const ERRNO: i64 = 1 << 12;
const SPECIFIC: i64 = 1 << 13;
const MODULE_DATA: i64 = 1 << 14;
/// Blocks from one site that are told apart while all are in use. One more object stands for the rest.
const GENERATIONS: usize = 8;
const GETRANDOM: u64 = 318;
/// `getpid`, `gettid` and `futex`.
const HARMLESS_SYSTEM_CALLS: [u64; 3] = [39, 186, 202];
/// What `ioctl` and its kin are taken to write at most.
const LARGEST_REQUEST: i64 = 256;
/// They return how many bytes they wrote. `recv` may say how many it dropped too.
const COUNTING: [&str; 5] = ["read", "__read_chk", "pread", "pread64", "getrandom"];
/// A handler of the library's may run before they return.
const SIGNALLING: [&str; 3] = ["raise", "kill", "pthread_kill"];
const STARTING_THREADS: [&str; 2] = ["pthread_create", "thrd_create"];

/// One call of a function with a model.
struct Import<'a> {
    site: Site,
    name: &'a str,
    model: &'static Model,
    arguments: &'a Arguments<'a>,
}

impl Interpreter<'_> {
    pub(super) fn import(
        &mut self,
        site: Site,
        name: &str,
        arguments: &Arguments,
        state: &mut State,
    ) -> Result<Vec<(Location, Lanes)>, BudgetSpent> {
        if SYNCHRONISING.iter().any(|start| name.starts_with(start)) {
            self.run_threads(site, arguments, state)?;
        }
        if SIGNALLING.contains(&name) {
            self.forget_numbers(memory::Extent::whole(ObjectId::DATA), state);
        }
        let result = match libc::timing_model(name) {
            None if name == "pthread_join" => Some(self.join_thread(&arguments.at(1), state)),
            Some(model) => self.modelled(&Import { site, name, model, arguments }, state)?,
            None if name == "_ZNSt6thread4joinEv" => Some(self.join_standard_thread(&arguments.at(0), state)),
            None if name.starts_with("_ZNSt6thread15_M_start_thread") => self.start_standard_thread(arguments, state),
            None if name == "dlsym" || name == "dlvsym" => self.look_up_import(&arguments.at(1), state),
            None if name == TLS_DESCRIPTOR => Some(Number::between(64, (-LONGEST, -1), false).into()),
            None => self.gmp(site, name, arguments, state),
        };
        match result {
            Some(result) => Ok(vec![(RAX, smallvec![result])]),
            None => self.foreign(site, Some(name), arguments, state),
        }
    }

    /// None if the model does not cover this call.
    fn modelled(&mut self, call: &Import, state: &mut State) -> Result<Option<Word>, BudgetSpent> {
        let (site, model) = (call.site, call.model);
        let at = |position: usize| call.arguments.at(position);
        self.transmit_arguments(call, state);
        let (mut secrecy, mut distance) = (None, None);
        match model.effect {
            Effect::Copy { to, from } => {
                let (read, written) = (self.extent_of(call, from, state), self.extent_of(call, to, state));
                secrecy = model.branches_on_memory().then(|| self.examine_strings(call, state)).flatten();
                self.copy(Some(site), &at(to), &at(from), &Length { secrecy: read.secrecy.or(secrecy), ..read }, state);
                if model.exact_length().is_none() && written.form.is_some() {
                    self.fill(None, &at(to), &Length { least: 0, ..written }, Word::constant(0), state);
                }
                distance = model.exact_length().map(at);
            }
            Effect::Append => {
                secrecy = self.examine_strings(call, state);
                self.fill(Some(site), &at(0), &Length::UNKNOWN, Word::any_or_secret(8, secrecy), state);
            }
            Effect::Fill { value } => {
                let length = self.extent_of(call, 0, state);
                self.fill(
                    Some(site),
                    &at(0),
                    &length,
                    value.map_or(Word::constant(0), |value| at(value).low(8)),
                    state,
                );
            }
            Effect::Compare | Effect::Search | Effect::Parse => {
                if let Some(result) = self.on_known_strings(call, state) {
                    return Ok(Some(result));
                }
                secrecy = self.examine_strings(call, state);
                if model.effect == Effect::Parse && at(1).number.maybe != 0 {
                    let end = self.within(&at(0), secrecy, state);
                    self.store_quietly(&at(1), end, state);
                } else if model.effect == Effect::Search && model.returned == Returned::Number {
                    return Ok(Some(Word {
                        trail: secrecy.unwrap_or_default(),
                        ..Number::between(64, (0, LONGEST), secrecy.is_some()).into()
                    }));
                }
            }
            Effect::Receive | Effect::Random => {
                let is_random = model.effect == Effect::Random || self.subject.statics.names_random_device;
                // A stream of C++'s may read from a string.
                let stream = model.arguments.iter().position(|role| *role == Argument::Handle).map(at);
                let kept = self.secrecy_in_reach(stream.filter(|_| call.name.starts_with("_ZNSi")).as_slice(), state);
                let byte = Word::any_or_secret(8, is_random.then(|| self.randomness()).flatten().or(kept));
                self.write_outputs(call, byte, state);
                secrecy = byte.secrecy().filter(|_| model.writes().next().is_none());
                if let (true, Some(Extent::Count(count))) =
                    (COUNTING.contains(&call.name), model.writes().next().map(|write| write.1))
                {
                    return Ok(Some(self.bytes_received(&at(count), state)));
                }
            }
            Effect::Send | Effect::Format | Effect::Service => {
                secrecy = self.secrecy_given(call, state);
                if secrecy.is_some() {
                    self.note_boundary(site, Some(call.name), true);
                }
                secrecy = secrecy.filter(|_| model.effect == Effect::Format);
                self.write_outputs(call, Word::any_or_secret(8, secrecy), state);
            }
            Effect::Allocate(allocation) => {
                let block = self.allocate(call, allocation, state);
                if model.returned == Returned::New {
                    return Ok(Some(block));
                }
                // If it fails, a pointer that was there stays.
                let old = self.load_quietly(&at(0), 8, Demand::Data, state).without_form();
                let kept = if old.provenance.is_pointer() && self.points_to_no_block(&old) {
                    self.domain.join(&block, &old)
                } else {
                    block
                };
                self.store_quietly(&at(0), kept, state);
            }
            Effect::Free if call.name == "munmap" => {} // it may unmap only a part
            Effect::Free => self.free(&at(0), state),
            Effect::SetSpecific => {
                let slot = self.thread_local(SPECIFIC);
                let earlier = self.load_quietly(&slot, 8, Demand::Kept, state);
                let both = self.domain.join_paths((&earlier, &state.known), (&at(1), &state.known));
                self.store_quietly(&slot, both, state);
            }
            Effect::SystemCall => return Ok(self.system_call(site, [at(0), at(1), at(2)], state)),
            Effect::CallsBack => return self.calls_back(call, state),
            Effect::LongJump => return Ok(None),
        }
        Ok(Some(match model.returned {
            Returned::Argument(position) => at(position),
            Returned::Within(position) => match distance {
                Some(distance) => self.domain.binary(Binary::Add, &at(position), &distance, 64, Some(&state.known)),
                None => self.within(&at(position), secrecy, state),
            },
            Returned::Errno => self.thread_local(ERRNO),
            Returned::ThreadLocal => self.module_variable(&at(0)),
            Returned::Specific => {
                let slot = self.thread_local(SPECIFIC);
                self.load_quietly(&slot, 8, Demand::Kept, state).without_form()
            }
            Returned::Foreign => {
                let object = *self
                    .made
                    .entry((site, 0))
                    .or_insert_with(|| self.domain.add_given_object(Region::named(Space::Unknown, call.name)));
                self.domain[object].is_single = false;
                let kept =
                    (0..model.arguments.len()).filter(|&position| model.arguments[position] == Argument::Kept).map(at);
                kept.fold(self.domain.perhaps_pointer_to(object), |all, word| self.domain.join(&all, &word))
            }
            Returned::Number | Returned::New => Word::any_or_secret(64, secrecy),
        }))
    }

    /// The time of a call shows its lengths, and whatever else it may branch on.
    fn transmit_arguments(&mut self, call: &Import, state: &State) {
        let mut shown: SmallVec<[Word; 3]> = smallvec![];
        for (position, role) in call.model.arguments.iter().enumerate() {
            let word = self.domain.refined(&call.arguments.at(position), &state.known);
            match (role, call.model.effect) {
                (Argument::Count, _) => shown.insert(0, Word { is_public_pointer: false, ..word }),
                (Argument::Number, Effect::Search) => {
                    _ = word.low(8).secrecy().map(|trail| self.leak(call.site, LeakKind::SecretBranch, trail).is_some())
                }
                (Argument::Number, effect) if effect != Effect::Send && word.low(32).is_secret() => shown.push(word),
                (Argument::Address | Argument::Handle, _) if word.is_secret() => shown.push(word),
                _ => {}
            }
            if *role == Argument::Address && self.record.is_on {
                self.record.handled.extend(self.domain.sets.places(&word.provenance).iter().map(|place| place.object));
            }
        }
        self.transmit(call.site, &shown);
    }

    fn measure(&mut self, call: &Import, extent: Extent, pointer: &Word, state: &mut State) -> Length {
        let at = |position: usize| call.arguments.at(position);
        match extent {
            Extent::Bytes(bytes) => Length::exactly(bytes as i64),
            Extent::Count(count) => self.length(&at(count), &state.known),
            Extent::Product(one, other) => {
                let product = self.domain.binary(Binary::Mul, &at(one), &at(other), 64, Some(&state.known));
                self.length(&product, &state.known)
            }
            Extent::String => {
                self.known_string(pointer, state).map_or(Length::UNKNOWN, |text| Length::exactly(text.len() as i64 + 1))
            }
            Extent::StringWithin(count) => {
                let (string, limit) =
                    (self.measure(call, Extent::String, pointer, state), self.length(&at(count), &state.known));
                Length { least: string.least.min(limit.least), most: string.most.min(limit.most), form: None, ..limit }
            }
            Extent::Unknown => Length::UNKNOWN,
        }
    }

    fn extent_of(&mut self, call: &Import, position: usize, state: &mut State) -> Length {
        match (call.model.arguments[position], call.model.extent(position)) {
            (Argument::Writes(Extent::String), _) | (_, None) => Length::UNKNOWN,
            (_, Some(extent)) => self.measure(call, extent, &call.arguments.at(position), state),
        }
    }

    /// The trail of a secret in what it reads.
    fn secrecy_read(&mut self, call: &Import, state: &mut State) -> Option<Trail> {
        let reads = call.model.reads().map(|(position, extent)| {
            let is_request = extent == Extent::Unknown && call.model.effect == Effect::Service;
            let (pointer, length) = (call.arguments.at(position), self.extent_of(call, position, state));
            if is_request { None } else { self.secrecy_at(Some(call.site), &pointer, &length, state) }
        });
        reads.fold(None, Option::or)
    }

    /// These functions stop at the first byte that settles the answer.
    fn examine_strings(&mut self, call: &Import, state: &mut State) -> Option<Trail> {
        let searched = (call.model.effect == Effect::Search && call.model.arguments.get(1) == Some(&Argument::Number))
            .then(|| call.arguments.at(1).low(8));
        let trail = self.secrecy_read(call, state).or(searched.and_then(|byte| byte.secrecy()))?;
        let length = self.extent_of(call, 0, state);
        if let Some(sink) =
            self.leak(call.site, LeakKind::SecretBranch, trail).filter(|_| call.model.effect == Effect::Compare)
        {
            sink.compares = Some(call.name.to_owned());
            sink.include(
                [Term {
                    low: length.least as u64,
                    high: length.most as u64,
                    secret: if length.secrecy.is_some() { u64::MAX } else { 0 },
                }]
                .into_iter(),
            );
        }
        Some(self.trails.through(trail, call.site.instruction))
    }

    /// Libraries look their algorithms up by name.
    fn on_known_strings(&mut self, call: &Import, state: &mut State) -> Option<Word> {
        let mut string = |position: usize| self.known_string(&call.arguments.at(position), state);
        let order = match call.name {
            "strlen" => return Some(Word::constant(string(0)?.len() as u64)),
            "strcmp" => string(0)?.cmp(&string(1)?),
            "strcasecmp" => string(0)?.to_ascii_lowercase().cmp(&string(1)?.to_ascii_lowercase()),
            _ => return None,
        };
        let sign = order as i128;
        Some(Number::between(32, (sign.min(255 * sign), sign.max(255 * sign)), false).into())
    }

    fn secrecy_given(&mut self, call: &Import, state: &mut State) -> Option<Trail> {
        let fixed = call.model.arguments;
        let numbers = (0..fixed.len())
            .filter(|&position| fixed[position] == Argument::Number && call.model.effect == Effect::Send);
        let sent = numbers.filter_map(|position| call.arguments.at(position).low(32).secrecy()).next();
        let format =
            fixed.iter().rposition(|role| *role == Argument::Reads(Extent::String)).filter(|_| call.model.variadic);
        let formatted = format.and_then(|format| self.format_values(call.site, format, call.arguments, state));
        sent.or(self.secrecy_read(call, state)).or(formatted)
    }

    /// Each may come short.
    fn write_outputs(&mut self, call: &Import, byte: Word, state: &mut State) {
        for (position, extent) in call.model.writes() {
            let (pointer, mut length) = (call.arguments.at(position), self.extent_of(call, position, state));
            if extent == Extent::Unknown {
                length.most = LARGEST_REQUEST;
            }
            if extent != Extent::Unknown || self.domain.is_real(&pointer.provenance) {
                self.fill(Some(call.site), &pointer, &Length { least: 0, ..length }, byte, state);
            }
        }
    }

    /// -1, or a number up to `count`.
    fn bytes_received(&mut self, count: &Word, state: &mut State) -> Word {
        let length = self.length(count, &state.known);
        let number = Number::between(64, (-1, (length.most as i128).min(LONGEST)), length.secrecy.is_some());
        let result = self.domain.named(Word { trail: length.secrecy.unwrap_or_default(), ..number.into() });
        if let Some(rest) =
            length.form.zip(self.domain.form(&result, 64, &state.known)).and_then(|(all, part)| all.minus(&part))
        {
            state.known.require(&self.domain.symbols, &rest);
        }
        result
    }

    /// Null, or somewhere from `start` on.
    fn within(&mut self, start: &Word, secrecy: Option<Trail>, state: &State) -> Word {
        let distance =
            Word { trail: secrecy.unwrap_or_default(), ..Number::between(64, (0, LONGEST), secrecy.is_some()).into() };
        let found = self.domain.binary(Binary::Add, start, &distance, 64, Some(&state.known));
        self.domain.join(&found, &Word::constant(0))
    }

    fn thread_local(&mut self, offset: i64) -> Word {
        let base = self.domain.pointer_to(ObjectId::THREAD);
        self.offset(&base, offset)
    }

    /// `index` points to two words, of which the second is the variable's offset if the linker knew it.
    fn module_variable(&mut self, index: &Word) -> Word {
        let place = self.domain.sets.sole(&index.provenance).filter(|place| place.object == ObjectId::DATA);
        let (image, cell) =
            (&self.subject.library.image, place.and_then(|place| place.offsets.exact()).map(|at| at as u64 + 8));
        let offset = cell
            .filter(|cell| !image.relocations.contains_key(cell))
            .and_then(|cell| image.read_array(cell))
            .map(u64::from_le_bytes);
        match offset.filter(|&offset| offset < 1 << 30) {
            Some(offset) => self.thread_local(MODULE_DATA + offset as i64),
            None => {
                let provenance = self.thread_local(MODULE_DATA).provenance.moved_by(&Offsets::new(0, UNBOUNDED, 1));
                Word { provenance, ..Word::any(64) }
            }
        }
    }

    fn allocate(&mut self, call: &Import, allocation: Allocation, state: &mut State) -> Word {
        let (site, first) = (call.site, call.arguments.at(0));
        let size = self.measure(call, allocation.size, &first, state);
        let alignment = match allocation.alignment {
            Alignment::Bytes(bytes) => bytes,
            Alignment::Argument(position) => {
                call.arguments.at(position).number.as_constant().filter(|bytes| bytes.is_power_of_two()).unwrap_or(1)
            }
        };
        let region =
            Region { function: self.function_at(site), site: site.instruction, ..Region::named(Space::Heap, "") };
        // The ways through a wrapper, as in `hook ? hook(size) : malloc(size)`, give one block between them.
        let is_last = self.subject.program(self.function_at(site)).is_last_call_of_wrapper(site.instruction);
        let made_at = if is_last { Site { instruction: 0, ..site } } else { site };
        // In a loop that stands for all its iterations, each further generation would cost a round.
        let distinct = if self.settling_loops > 0 { 1 } else { GENERATIONS };
        let is_free = |generation: &usize| {
            self.made.get(&(made_at, *generation)).is_none_or(|&object| state.memory.changed(object).is_none())
        };
        let generation = (0..distinct).find(is_free).unwrap_or(GENERATIONS);
        let is_new = !self.made.contains_key(&(made_at, generation));
        let object = *self.made.entry((made_at, generation)).or_insert_with(|| self.domain.add_object(region));
        self.domain.renew(object);
        self.bulk.met.allocations += 1;
        let block = &mut self.domain[object];
        block.is_single = generation < GENERATIONS;
        block.region.alignment = alignment.min(if is_new { PAGE } else { block.region.alignment });
        block.region.size =
            if is_new { Some(size.least) } else { block.region.size.map(|known| known.min(size.least)) }
                .filter(|&size| size > 0);
        state.memory.get_mut(&self.domain, object);
        let start = self.domain.pointer_to(object);
        // A new block holds nothing, so what may be written is all that it can hold.
        let whole = Length { least: 0, secrecy: None, ..size };
        match allocation.contents {
            Contents::Undefined => {}
            Contents::Zero => self.fill(None, &start, &Length::UNKNOWN, Word::constant(0), state),
            Contents::Mapped => self.fill(None, &start, &Length::UNKNOWN, Word::any(8), state),
            Contents::CopyOfFirst => {
                if call.model.branches_on_memory() {
                    self.examine_strings(call, state);
                }
                self.copy(Some(site), &start, &first, &whole, state);
            }
        }
        start
    }

    fn points_to_no_block(&self, pointer: &Word) -> bool {
        self.domain
            .sets
            .places(&pointer.provenance)
            .iter()
            .all(|place| self.domain[place.object].region.space != Space::Heap)
    }

    /// The site may then use the object again, and replace what it holds.
    fn free(&mut self, pointer: &Word, state: &mut State) {
        let place = self.domain.sets.sole(&pointer.provenance).filter(|place| place.offsets == Offsets::exactly(0));
        let is_one_block =
            |object: &ObjectId| self.domain[*object].region.space == Space::Heap && self.domain[*object].is_single;
        if let Some(object) = place
            .map(|place| place.object)
            .filter(is_one_block)
            .filter(|_| pointer.provenance.certainty == Certainty::Pointer)
        {
            state.memory.remove(object);
        }
    }

    fn system_call(&mut self, site: Site, [number, buffer, count]: [Word; 3], state: &mut State) -> Option<Word> {
        match number.number.resize(32).as_constant()? {
            GETRANDOM => {
                let (length, byte) = (self.length(&count, &state.known), Word::any_or_secret(8, self.randomness()));
                self.transmit(site, &[count]);
                self.fill(Some(site), &buffer, &Length { least: 0, ..length }, byte, state);
                return Some(self.bytes_received(&count, state));
            }
            number => HARMLESS_SYSTEM_CALLS.contains(&number).then_some(())?,
        }
        Some(Word::any(64))
    }

    pub(in crate::timing) fn system_call_instruction(
        &mut self,
        activation: &Activation,
        op: OpId,
        state: &mut State,
    ) -> Result<Word, BudgetSpent> {
        let (body, site) = (&activation.program.body, activation.site(op));
        let held = body.held(site.instruction);
        let given = |register| {
            held.as_ref()
                .and_then(|held| held.get(register))
                .filter(|value| body[op].args.contains(value))
                .map_or(Word::any(64), |value| *activation.value(value))
        };
        if let Some(result) = self.system_call(site, [RAX, ARGUMENTS[0], ARGUMENTS[1]].map(given), state) {
            return Ok(result);
        }
        let set =
            [ARGUMENTS[0], ARGUMENTS[1], ARGUMENTS[2], registers::R10, registers::R8, registers::R9].map(given).into();
        let arguments = Arguments { registers: &[], stack: *activation.value(body.stack_pointer), set };
        Ok(self.foreign(site, Some("syscall"), &arguments, state)?[0].1[0])
    }

    fn calls_back(&mut self, call: &Import, state: &mut State) -> Result<Option<Word>, BudgetSpent> {
        let (site, roles) = (call.site, call.model.arguments);
        let with_role = |wanted: Argument| {
            roles.iter().position(|role| *role == wanted).map(|position| call.arguments.at(position))
        };
        let (Some(callback), kept) = (with_role(Argument::Callback), with_role(Argument::Kept)) else {
            return Ok(Some(Word::any(64)));
        };
        let mut callees: Vec<Callee> = self.functions_in(&callback).into_iter().map(Callee::Function).collect();
        // `std::call_once` leaves its function in a thread-local variable, for the C++ runtime to call.
        let is_proxy = |place: &Place| matches!(self.callables.get(&place.object), Some(Callable::Import(name)) if &**name == "__once_proxy");
        if self.domain.sets.places(&callback.provenance).iter().any(is_proxy) {
            let left = state.memory.get(&self.domain, ObjectId::THREAD).segments().iter();
            callees.extend(left.flat_map(|segment| self.functions_in(&segment.word)).map(Callee::Function));
        }
        if callees.is_empty() || callback.provenance.certainty > Certainty::Nullable {
            callees.push(Callee::Application);
        }
        if call.model.branches_on_memory() {
            return self.sort(call, &callees, state).map(Some);
        }
        self.write_outputs(call, Word::any(8), state);
        if STARTING_THREADS.contains(&call.name) {
            self.add_thread(callback, kept.unwrap_or(Word::any(64)));
        }
        // What sets up the library's globals leaves nothing that a later read of them does not allow for.
        let draws_random = self.draws_random(&self.functions_in(&callback));
        if kept.is_some() || draws_random || self.refinement.peers.is_some() || self.global_secrecy(state).is_some() {
            let result = self.call_back(site, &callees, kept.as_slice(), call.arguments, state)?;
            // Another call may hand out what a thread returns.
            if STARTING_THREADS.contains(&call.name) {
                self.domain.escape(&result.provenance);
                if result.is_secret() {
                    self.overwrite(memory::Extent::whole(ObjectId::OUTSIDE), Word::secret(8, result.trail), state);
                }
            }
        } else {
            self.functions_in(&callback).into_iter().for_each(|function| self.forget_variables_under(function, state));
        }
        Ok(Some(Word::any(64)))
    }

    /// Null, or a function that has a model. Libraries look `getrandom` up, to run where it is missing too.
    fn look_up_import(&mut self, name: &Word, state: &mut State) -> Option<Word> {
        let name = String::from_utf8(self.known_string(name, state)?).ok()?;
        libc::timing_model(&name)?;
        let function = self.import_pointer(&name.into());
        Some(self.domain.join(&function, &Word::constant(0)))
    }

    fn sort(&mut self, call: &Import, comparison: &[Callee], state: &mut State) -> Result<Word, BudgetSpent> {
        let (array, length) = (call.arguments.at(0), self.extent_of(call, 0, state));
        let stride = call.arguments.at(2).number.as_constant().unwrap_or(1) as i64;
        let element = Word {
            provenance: array.provenance.moved_by(&Offsets::new(0, (length.most - 1).max(0), stride)),
            ..Word::any(64)
        };
        let size = self.length(&call.arguments.at(2), &state.known);
        self.copy(Some(call.site), &element, &element, &size, state);
        if let Some(trail) =
            self.call_back(call.site, comparison, &[element; 2], call.arguments, state)?.low(32).secrecy()
        {
            self.leak(call.site, LeakKind::SecretBranch, trail);
            self.fill(None, &array, &Length { least: 0, ..length }, Word::secret(8, trail), state);
        }
        Ok(Word::any(64))
    }
}
