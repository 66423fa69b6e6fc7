//! Evaluates the operations of one block.

use iced_x86::Mnemonic;
use lifter::ir::{Kind, NodeId, OpId, Opaque, Operand, Operation, Slot};
use lifter::x86::registers::{RAX, RDX};
use smallvec::SmallVec;

use super::call_sites::passes_only_registers;
use super::program::{Action, Compared, Demand, Step, binary_of};
use super::{Activation, BudgetSpent, Interpreter, Lanes, State};
use crate::timing::domain::arithmetic::Binary;
use crate::timing::domain::comparison::Test;
use crate::timing::domain::constraints::Constraints;
use crate::timing::domain::number::{Number, mask};
use crate::timing::domain::objects::{ObjectId, PAGE};
use crate::timing::domain::pointers::Offsets;
use crate::timing::domain::word::Word;
use crate::timing::latency::variable_operands;

/// A value that ranges over less than this may well be an index, however it was computed.
const NARROW: u64 = 1 << 16;
const MOST_THRESHOLDS: usize = 4096;

impl Interpreter<'_> {
    /// Whether control reaches the block's end.
    pub(super) fn run_steps(
        &mut self,
        activation: &mut Activation,
        node: NodeId,
        state: &mut State,
    ) -> Result<bool, BudgetSpent> {
        let program = activation.program.clone();
        let steps = &program.steps[node.index()];
        if let Some(dependencies) = &program.dependencies[node.index()] {
            let mut last = activation.last_runs[node.index()].take();
            let goes_on = self.run_changed_steps(activation, (steps, dependencies), &mut last, state);
            activation.last_runs[node.index()] = last;
            return goes_on;
        }
        for step in steps {
            if !self.run_step(activation, step, state)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether control goes on.
    #[inline]
    pub(super) fn run_step(
        &mut self,
        activation: &mut Activation,
        step: &Step,
        state: &mut State,
    ) -> Result<bool, BudgetSpent> {
        activation.values[step.word as usize] = match step.action {
            Action::Binary(operation, left, right) => {
                let (left, right) = (&activation.values[left as usize], &activation.values[right as usize]);
                if step.demand == Demand::Data {
                    self.domain.binary(operation, left, right, step.bits as u32, None)
                } else {
                    let at = activation.program.body[step.op].address;
                    let word = self.steering_binary(operation, left, right, step, &state.known, at);
                    if operation == Binary::Add && self.indexes_null(activation, step, &word) {
                        self.null_element(word)
                    } else {
                        word
                    }
                }
            }
            Action::Place(place) => self.place(activation, place),
            Action::Anchor => self.anchor(activation, step.op, &state.known),
            Action::Canary => Word::any(64),
            Action::Other if step.bits > 64 && Self::mix_secret_vectors(activation, step.op) => return Ok(true),
            Action::Other => return self.run_other(activation, step, state),
        };
        Ok(true)
    }

    /// As in `&x->limbs[i]`, where nothing shows that the path is taken only once there are limbs.
    fn indexes_null(&self, activation: &Activation, sum: &Step, word: &Word) -> bool {
        let body = &activation.program.body;
        let is_null = |&arg: &OpId| {
            let source = body.source_of(arg);
            activation.value(arg).number.maybe == 0 && body[source].kind == Kind::Load && body[source].bits == 64
        };
        sum.bits == 64
            && word.number.maybe >= PAGE
            && self.domain.is_scaled(word)
            && body[sum.op].args.iter().any(is_null)
    }

    fn null_element(&mut self, word: Word) -> Word {
        let provenance = self.domain.perhaps_pointer_to(ObjectId::NULL).provenance.moved_by(&Offsets::ANY);
        Word { provenance, ..word.without_form() }
    }

    fn steering_binary(
        &mut self,
        operation: Binary,
        left: &Word,
        right: &Word,
        step: &Step,
        known: &Constraints,
        at: u64,
    ) -> Word {
        let is_data = |word: &Word| word.is_secret_data() && !word.has_form();
        let is_linear = step.demand == Demand::Compared || !(is_data(left) || is_data(right));
        let word = self.domain.binary(operation, left, right, step.bits as u32, is_linear.then_some(known));
        if let (Binary::And, Some(most @ 1..NARROW), false) = (operation, right.number.as_constant(), word.is_secret())
        {
            self.note_threshold(most as i64);
        }
        let word = if step.demand >= Demand::Steers { self.through(word, at) } else { word };
        if operation == Binary::Mul { self.name_input(word, step.demand) } else { self.name_result(word, step.demand) }
    }

    pub(super) fn deserves_name(word: &Word, demand: Demand) -> bool {
        match demand {
            Demand::Dead | Demand::Data => false,
            Demand::Kept => !word.is_secret() || word.provenance.is_pointer(),
            Demand::Steers => !word.is_secret_data(),
            Demand::Compared => true,
        }
    }

    /// For a value that comes from elsewhere: from memory, a call or another block.
    #[inline]
    pub(super) fn name_input(&mut self, word: Word, demand: Demand) -> Word {
        if !word.has_form() && Self::deserves_name(&word, demand) { self.domain.named(word) } else { word }
    }

    #[inline]
    fn name_result(&mut self, word: Word, demand: Demand) -> Word {
        let is_hash = demand == Demand::Kept && word.number.span() >= NARROW && !word.provenance.is_pointer();
        if is_hash { word } else { self.name_input(word, demand) }
    }

    fn note_threshold(&mut self, limit: i64) {
        if self.running_loops > 0 && self.thresholds.len() < MOST_THRESHOLDS && self.thresholds.last() != Some(&limit) {
            self.thresholds.push(limit);
        }
    }

    pub fn offset(&mut self, pointer: &Word, by: i64) -> Word {
        if by == 0 {
            return *pointer;
        }
        self.domain.binary(Binary::Add, pointer, &Word::constant(by as u64), 64, Some(&self.nothing_known))
    }

    /// Above the return address lies the caller's frame.
    pub(super) fn place(&mut self, activation: &Activation, place: Slot) -> Word {
        let is_callers = place.offset >= 8 && place.anchor == activation.program.body.stack_pointer;
        if is_callers
            && place.offset == 8
            && activation.program.named_arguments.is_some()
            && self.has_only_register_arguments(activation)
        {
            // A `va_list` would else lead to all of the caller's locals.
            return self.domain.pointer_to(ObjectId::OUTSIDE);
        }
        let link = if is_callers { self.frames.get(&activation.frames[0]).and_then(|frame| frame.link) } else { None };
        self.offset(&link.unwrap_or(*activation.value(place.anchor)), place.offset)
    }

    fn has_only_register_arguments(&self, activation: &Activation) -> bool {
        if self.frames.get(&activation.frames[0]).is_some_and(|frame| frame.has_spare_register) {
            return true;
        }
        let Some((outer, instruction)) = self.contexts[activation.context].caller else { return false };
        let caller = self.subject.program(self.contexts[outer].function);
        let mut calls = caller.calls.iter().filter(|(call, _)| caller.body[**call].address == instruction);
        calls.next().is_some_and(|(&call, _)| passes_only_registers(&caller.body, call))
    }

    /// What lies below a new stack pointer is an object of its own, at no known distance from the rest of the frame.
    fn anchor(&mut self, activation: &mut Activation, op: OpId, known: &Constraints) -> Word {
        let program = activation.program.clone();
        let (body, operation) = (&*program.body, binary_of(program.body[op].kind).unwrap_or(Binary::Add));
        let (before, amount) = (*activation.value(body.arg(op, 0)), *activation.value(body.arg(op, 1)));
        let value = self.domain.binary(operation, &before, &amount, 64, Some(known));
        if operation == Binary::Add && amount.number.resize(64).signed(64).0 >= 0 {
            return value;
        }
        let realigned = realignment(body, op);
        let alignment = realigned.unwrap_or(value.number.stride().clamp(1, PAGE));
        let (object, mut start) = self.open_frame(
            activation,
            op,
            alignment,
            if realigned.is_some() { 0 } else { value.number.ones % alignment },
        );
        // clang may get to an `alloca` by subtracting its size once more from the older stack pointer.
        for older in self
            .domain
            .sets
            .places(&before.provenance)
            .iter()
            .filter(|_| operation != Binary::And && realigned.is_none())
        {
            self.has_allocas = true;
            let allocas = &mut self.frames.entry(older.object).or_default().allocas;
            if allocas.iter().all(|known| known.0 != object) {
                allocas.push((object, older.offsets.high));
            }
        }
        if value.is_secret() {
            start = Word { trail: value.trail, number: start.number.with_secret(u64::MAX), ..start.without_form() };
        }
        start
    }

    pub(super) fn operand(&self, activation: &Activation, operand: Operand) -> Word {
        match operand {
            Operand::Value(op) => *activation.value(op),
            Operand::Number(value) => Word::constant(value),
        }
    }

    pub(super) fn test(&mut self, activation: &Activation, compared: &Compared, known: &Constraints) -> Test {
        let (left, right) = (self.operand(activation, compared.left), self.operand(activation, compared.right));
        for (limit, moving) in [(&left, &right), (&right, &left)] {
            let place = self.domain.sets.sole(&limit.provenance).filter(|_| limit.provenance.is_pointer());
            let number = limit.number.resize(compared.bits);
            let value = place.map_or(number.as_constant().map(|_| number.signed(compared.bits).0 as i64), |place| {
                place.offsets.exact()
            });
            if let Some(value) = value.filter(|value| moving.number.span() > 0 && value.unsigned_abs() < 1 << 30) {
                self.note_threshold(value);
            }
        }
        self.domain.compare(&left, &right, compared.relation, compared.bits, known)
    }

    /// Whether control goes on.
    fn run_other(&mut self, activation: &mut Activation, step: &Step, state: &mut State) -> Result<bool, BudgetSpent> {
        let program = activation.program.clone();
        let (op, bits, demand) = (&program.body[step.op], step.bits as u32, step.demand);
        let known = (demand > Demand::Data).then_some(&state.known);
        let secrecy = |words: &[Word], bits: u32| {
            words.iter().find(|word| word.number.secret & mask(bits) != 0).map(|word| word.trail)
        };
        let word = match op.kind {
            Kind::Load => {
                self.load(activation, step, state);
                return Ok(true);
            }
            Kind::Store => {
                self.store(activation, step.op, state);
                return Ok(true);
            }
            Kind::Call(_) => {
                let results = self.call(activation, step.op, state)?;
                return Ok(results.map(|results| activation.results = results).is_some());
            }
            Kind::Result(location) => {
                let given =
                    activation.results.iter().find(|result| result.0 == location).map(|result| result.1.clone());
                for (lane, index) in program.words(step.op).enumerate() {
                    let word = given.as_ref().and_then(|lanes| lanes.get(lane)).copied().unwrap_or(Word::any(64));
                    activation.values[index] = if location == RAX { self.name_input(word, demand) } else { word };
                }
                return Ok(true);
            }
            Kind::LoadRange => {
                let (address, length) = (*activation.value(op.args[0]), *activation.value(op.args[1]));
                Word::any_or_secret(bits.min(64), self.examine(activation.site(step.op), &address, &length, state))
            }
            Kind::StoreRange => {
                self.store_range(activation, step.op, state);
                return Ok(true);
            }
            Kind::Latency => {
                self.transmit_operands(activation, step.op, &op.args, &state.known);
                return Ok(true);
            }
            Kind::Branch | Kind::Switch | Kind::Return | Kind::Fence | Kind::NewStack | Kind::Track => return Ok(true),
            Kind::Flags(_) => {
                Word::any_or_secret(64, op.args.iter().find_map(|&arg| secrecy(activation.lanes(arg), bits)))
            }
            Kind::Condition(_) => match program.comparison(step.op) {
                Some(_) if program.body.users(step.op).iter().all(|&user| program.body[user].kind == Kind::Branch) => {
                    return Ok(true);
                }
                Some(compared) => {
                    let test = self.test(activation, compared, &state.known);
                    test.outcome.map_or(Word::any_or_secret(1, test.secrecy), |holds| {
                        Word::constant((holds != compared.is_negated) as u64)
                    })
                }
                None => Word::any_or_secret(1, op.args.iter().find_map(|&arg| secrecy(activation.lanes(arg), 64))),
            },
            Kind::Opaque(opaque) => {
                if step.has_variable_latency {
                    self.transmit_operands(
                        activation,
                        step.op,
                        variable_operands(opaque.operation, &op.args),
                        &state.known,
                    );
                }
                if opaque.operation == Operation::Instruction(Mnemonic::Syscall) && opaque.output == Some(RAX) {
                    self.system_call_instruction(activation, step.op, state)?
                } else if bits > 64 || opaque.lane > 0 {
                    return Ok(self.set_lanes(activation, step.op, |this, activation| {
                        this.vector(activation, step.op, &state.known)
                    }));
                } else {
                    let word = self.opaque(activation, step.op, opaque, &state.known);
                    self.name_result(word, demand)
                }
            }
            _ if bits > 64 || matches!(op.kind, Kind::Shuffle(_)) => {
                return Ok(self.set_lanes(activation, step.op, |this, activation| {
                    this.vector(activation, step.op, &state.known)
                }));
            }
            Kind::Low => {
                let word = activation.value(op.args[0]).low(bits);
                self.name_result(word, demand)
            }
            Kind::Extend { from } => {
                let word = self.domain.extend(activation.value(op.args[0]), from as u32, bits, known);
                self.name_result(word, demand)
            }
            Kind::Insert { lowest, width } => self
                .domain
                .insert(activation.value(op.args[0]), activation.value(op.args[1]), lowest as u32, width as u32)
                .low(bits),
            Kind::Select => self.select(activation, step, state),
            _ => *activation.value(op.args[op.args.len() - 1]),
        };
        activation.values[step.word as usize] = word;
        Ok(true)
    }

    fn set_lanes(
        &mut self,
        activation: &mut Activation,
        op: OpId,
        compute: impl FnOnce(&mut Self, &Activation) -> Lanes,
    ) -> bool {
        let (lanes, words) = (compute(self, activation), activation.program.words(op));
        activation.values[words].copy_from_slice(&lanes);
        true
    }

    fn transmit_operands(&mut self, activation: &Activation, op: OpId, operands: &[OpId], known: &Constraints) {
        if operands.iter().any(|&operand| activation.lanes(operand).iter().any(Word::is_secret)) {
            let words = operands.iter().map(|&operand| match activation.lanes(operand) {
                [word] => Word { is_public_pointer: false, ..self.domain.refined(word, known) },
                lanes => Word::any_or_secret(64, lanes.iter().find_map(Word::secrecy)),
            });
            let words: SmallVec<[Word; 3]> = words.collect();
            self.transmit(activation.site(op), &words);
        }
    }

    fn select(&mut self, activation: &mut Activation, step: &Step, state: &mut State) -> Word {
        let program = activation.program.clone();
        let (args, bits) = (&program.body[step.op].args, step.bits as u32);
        let chooser = activation.value(args[0]).low(1);
        let mut arms = [args[1], args[2]].map(|arm| activation.value(arm).low(bits));
        if let Some(is_set) = chooser.number.as_constant().or((args[1] == args[2]).then_some(1)) {
            return arms[1 - is_set as usize];
        }
        let mut paths = [state.known.clone(), state.known.clone()];
        let is_data =
            step.demand == Demand::Data || (step.demand == Demand::Kept && arms.iter().any(Word::is_secret_data));
        if let Some(compared) = program.comparison(args[0]).filter(|_| !is_data) {
            let test = self.test(activation, compared, &state.known);
            for (index, holds) in [!compared.is_negated, compared.is_negated].into_iter().enumerate() {
                if !self.domain.assume(&test, holds, &mut paths[index]) {
                    return arms[1 - index];
                }
                let refined =
                    self.refined_pointer(activation, compared, &test, holds).filter(|new| new.op == args[index + 1]);
                arms[index] = refined.map_or(arms[index], |new| new.word.low(bits));
            }
        }
        if arms[0].is_same_value(&arms[1]) {
            return arms[0];
        }
        let mut word = self.domain.join_paths((&arms[0], &paths[0]), (&arms[1], &paths[1]));
        // That an arm is known when it is chosen does not make the choice public.
        let unrefined = [args[1], args[2]].map(|arm| activation.value(arm).low(bits));
        if let Some(trail) = chooser.secrecy() {
            word = self.domain.tainted(&word, unrefined.iter().find_map(Word::secrecy).unwrap_or(trail));
            word = self.through(word, program.body[step.op].address);
        }
        if !Self::deserves_name(&word, step.demand) {
            return word;
        }
        self.domain.name_choice(word, [(&arms[0], &paths[0]), (&arms[1], &paths[1])], &mut state.known)
    }

    /// For a result of up to 64 bits.
    fn opaque(&mut self, activation: &Activation, op: OpId, opaque: Opaque, known: &Constraints) -> Word {
        use Mnemonic::{
            Bsf, Bsr, Cmpxchg, Cpuid, Div, Idiv, Lzcnt, Popcnt, Rdrand, Rdseed, Rdtsc, Rdtscp, Tzcnt, Xadd, Xchg,
            Xgetbv,
        };
        let (args, bits) = (&activation.program.body[op].args, activation.program.body[op].bits as u32);
        let words = || args.iter().flat_map(|&arg| activation.lanes(arg));
        let secrecy = words().find_map(Word::secrecy);
        let ranged = |range| Word {
            trail: secrecy.unwrap_or_default(),
            ..Number::between(bits, range, secrecy.is_some()).into()
        };
        let mut word = Word::any_or_secret(bits, secrecy);
        match opaque.operation {
            Operation::MulHigh => {
                let [left, right] = [args[0], args[1]].map(|arg| activation.value(arg).number.resize(64));
                word.number = left.multiply_high(&right);
            }
            Operation::Differs => {
                let (left, right) = (activation.value(args[0]), activation.value(args[1]));
                let test =
                    self.domain.compare(left, right, crate::timing::domain::comparison::Relation::Equal, 64, known);
                return test
                    .outcome
                    .map_or(Word::any_or_secret(1, test.secrecy), |equal| Word::constant(!equal as u64));
            }
            Operation::Instruction(Cpuid | Xgetbv | Rdtsc | Rdtscp) => return Word::any(bits),
            Operation::Instruction(Rdrand | Rdseed) => return Word::any_or_secret(bits, self.randomness()),
            Operation::Instruction(mnemonic @ (Popcnt | Lzcnt | Tzcnt)) => {
                let is_count = opaque.output.is_some_and(|register| register < 16) && args.len() == 1 && bits >= 32;
                let source = activation.value(args[0]).number.resize(bits).as_constant().filter(|_| is_count);
                return source.map_or(ranged((0, bits as i128)), |source| {
                    Word::constant(match mnemonic {
                        Popcnt => source.count_ones(),
                        Lzcnt => source.leading_zeros() - (64 - bits),
                        _ => source.trailing_zeros().min(bits),
                    } as u64)
                });
            }
            // A source of zero leaves the destination as it was, which code relies on only after it has set that.
            Operation::Instruction(Bsf | Bsr) => {
                let kept =
                    args[1..].iter().map(|&arg| activation.value(arg).low(bits)).find(|old| old.number.span() == 0);
                let position = ranged((0, bits as i128 - 1));
                let Some(kept) = kept else { return position };
                let both = self.domain.join(&position, &kept);
                return secrecy.map_or(both, |trail| self.domain.tainted(&both, trail));
            }
            Operation::Instruction(mnemonic @ (Div | Idiv)) if bits >= 32 => {
                if let Some(range) = self.division(activation, op, opaque.output == Some(RDX), mnemonic == Idiv, known)
                {
                    word = ranged(range);
                }
            }
            Operation::Instruction(Xchg | Cmpxchg | Xadd) if bits == 64 => {
                word.provenance = self.domain.mixed(words());
                return word;
            }
            _ => {}
        }
        // A string instruction only moves the pointers that it reads through.
        let body = &activation.program.body;
        let is_address =
            |arg: &OpId| args.iter().any(|&read| body[read].kind == Kind::LoadRange && body.arg(read, 0) == *arg);
        let lanes = |are_addresses: bool| {
            args.iter().filter(move |arg| is_address(arg) == are_addresses).flat_map(|&arg| activation.lanes(arg))
        };
        let (lost, moved) = (self.domain.taken_apart(lanes(false)), self.domain.mixed(lanes(true)));
        if word.number.may_be_address() {
            word.provenance = self.domain.unite(&lost, &moved);
        }
        word
    }

    /// The range of a quotient or remainder, if no operand is negative and the dividend fits one register.
    fn division(
        &mut self,
        activation: &Activation,
        op: OpId,
        remainder: bool,
        signed: bool,
        known: &Constraints,
    ) -> Option<(i128, i128)> {
        let bits = activation.program.body[op].bits as u32;
        let [divisor, low, high] =
            activation.program.division(op)?.map(|part| self.domain.refined_low(activation.value(part), bits, known));
        if signed && [divisor, low, high].iter().any(|part| part.signed(bits).0 < 0) {
            return None;
        }
        let ((least, most), (first, last)) = (divisor.unsigned(), low.unsigned());
        match (remainder, high.maybe == 0) {
            (true, true) if least == most && first == last && least > 0 => Some((first % least, first % least)),
            (true, fits) => Some((0, (most - 1).max(0).min(if fits { last } else { most }))),
            (false, true) => Some((first / most.max(1), last / least.max(1))),
            (false, false) => None,
        }
    }
}

/// The alignment that `rsp - ((rsp & mask) + size)` has.
fn realignment(body: &lifter::ir::Body, op: OpId) -> Option<u64> {
    let amount = &body[body.arg(op, 1)];
    let size = (amount.kind == Kind::Add).then(|| body[amount.args[1]].constant()).flatten();
    let masked = if size.is_some() { &body[amount.args[0]] } else { amount };
    (body[op].kind == Kind::Sub && masked.kind == Kind::And && masked.args[0] == body.arg(op, 0)).then_some(())?;
    let step = body[masked.args[1]].constant()?.checked_add(1)?;
    (step.is_power_of_two() && step <= PAGE && size.unwrap_or(0) % step == 0).then_some(step)
}
