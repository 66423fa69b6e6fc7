//! The abstract value of up to 64 bits, how it gets a linear form, and how two of them are joined.

use super::Domain;
use super::constraints::{Constraints, FAR};
use super::linear::{Field, Form, Meaning, Symbol, TermsId};
use super::number::{Number, Range, hull, mask};
use super::objects::ObjectId;
use super::pointers::{Certainty, Offsets, Places, Provenance};
use crate::timing::explanations::trails::Trail;

/// Lengths and loop counters stay below this.
pub const LONGEST: i128 = 1 << 46;
const LARGEST_BUFFER: i128 = 4096;

/// The low `bits` bits of a value are congruent to this sum. With no bits, nothing is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Linear {
    pub constant: i64,
    pub terms: TermsId,
    pub bits: u8,
}

#[derive(Clone, Copy, Debug)]
pub struct Word {
    pub number: Number,
    pub provenance: Provenance,
    pub linear: Linear,
    /// How its secret got here.
    pub trail: Trail,
    /// It is a public pointer or else secret data, as where a write with no known end may have passed over a pointer.
    pub is_public_pointer: bool,
}

/// Trails explain a value and are no part of it.
impl PartialEq for Word {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
            && self.linear == other.linear
            && self.provenance == other.provenance
            && self.is_public_pointer == other.is_public_pointer
    }
}

impl From<Number> for Word {
    #[inline]
    fn from(number: Number) -> Self {
        Self {
            number,
            provenance: Provenance::NONE,
            linear: Linear::default(),
            trail: Trail::NONE,
            is_public_pointer: false,
        }
    }
}

impl Word {
    pub fn constant(value: u64) -> Self {
        Number::constant(value).into()
    }

    pub fn any(bits: u32) -> Self {
        Number::any(bits, false).into()
    }

    #[inline]
    pub fn secret(bits: u32, trail: Trail) -> Self {
        Self { trail, ..Number::any(bits, true).into() }
    }

    pub fn any_or_secret(bits: u32, trail: Option<Trail>) -> Self {
        trail.map_or(Self::any(bits), |trail| Self::secret(bits, trail))
    }

    #[inline]
    pub fn is_secret(&self) -> bool {
        self.number.is_secret()
    }

    /// Its trail, if it is secret.
    #[inline]
    pub fn secrecy(&self) -> Option<Trail> {
        self.is_secret().then_some(self.trail)
    }

    pub fn has_form(&self) -> bool {
        self.linear.bits != 0
    }

    /// Whether its form says all that there is to say of it, and not just of its low bits.
    pub fn has_whole_form(&self) -> bool {
        self.has_form() && self.number.maybe <= mask(self.linear.bits as u32)
    }

    pub fn without_form(mut self) -> Self {
        self.linear = Linear::default();
        self
    }

    /// Secret, and too wide for an index or a length. Knowing more of it only costs time.
    #[inline]
    pub fn is_secret_data(&self) -> bool {
        // Half of a vector of 32-bit elements may hold two indices.
        let has_wide_half = self.number.maybe & 0xfff0_0000_fff0_0000 != 0;
        self.is_secret() && self.number.span() >= 1 << 20 && has_wide_half && self.provenance.is_none()
    }

    /// Its low bits. The low half of a pointer leads nowhere until the high half is taken too, and that escapes.
    #[inline]
    pub fn low(mut self, bits: u32) -> Self {
        if bits < 64 && self.number.maybe > mask(bits) {
            self.number = self.number.resize(bits);
            self.linear.bits = self.linear.bits.min(bits as u8);
            (self.provenance, self.is_public_pointer) = (Provenance::NONE, false);
        }
        self
    }

    pub fn revealed(mut self) -> Self {
        if self.is_secret() {
            (self.number, self.is_public_pointer) = (self.number.with_secret(0), false);
            self.linear = Linear::default();
        }
        self
    }

    /// Whether both are the same value, and not merely described alike.
    pub fn is_same_value(&self, other: &Self) -> bool {
        self.linear == other.linear && self.has_whole_form() && other.has_whole_form()
    }
}

impl Number {
    /// For a value that nothing else is known of.
    pub fn may_be_address(&self) -> bool {
        let (low, high) = self.nearest_zero(64);
        self.span() > 0 && self.maybe >> 46 != 0 && (high >= (1 << 47) - 1 || low < -LONGEST)
    }

    pub fn as_index(&self) -> Offsets {
        let number = self.resize(64);
        match number.as_constant() {
            Some(value) if (value as i64).unsigned_abs() < 1 << 50 => Offsets::exactly(value as i64),
            _ => Offsets::of_index(number.nearest_zero(64), number.stride() as i64),
        }
    }
}

/// How far a loop's head has got.
#[derive(Clone, Copy)]
pub struct Widening<'a> {
    pub round: u32,
    /// Sorted: numbers and offsets that the loop compares with.
    pub thresholds: &'a [i64],
}

impl Domain {
    fn stored_form(&self, word: &Word) -> Form {
        Form { terms: *self.symbols.terms(word.linear.terms), constant: word.linear.constant as i128 }
    }

    /// Congruent to the word modulo 2^`bits`.
    pub fn form(&mut self, word: &Word, bits: u32, known: &Constraints) -> Option<Form> {
        let own = word.linear.bits as u32;
        if let Some(value) = word.number.as_constant() {
            Some(Form::constant(value as i64 as i128).modulo(bits))
        } else if own >= bits {
            Some(self.stored_form(word))
        } else if own > 0 && word.number.maybe <= mask(own) {
            Some(self.exact(&self.stored_form(word), &word.number.resize(own), own, false, known).0)
        } else {
            None
        }
    }

    pub fn set_form(&mut self, word: &mut Word, form: Option<Form>, bits: u32) {
        word.linear = Linear::default();
        let Some(form) = form.filter(|_| word.number.span() > 0) else { return };
        let form = if bits >= 32 { form.modulo(bits) } else { form };
        if form.terms.is_empty() {
            word.number = word.number.insert(&Number::constant(form.constant as u64 & mask(bits)), 0, bits);
            word.provenance = Provenance::NONE;
        } else {
            word.linear =
                Linear { constant: form.constant as i64, terms: self.symbols.intern(&form.terms), bits: bits as u8 };
        }
    }

    /// A form that equals, as a signed or unsigned integer, a number that `form` is congruent to. Also its bounds.
    pub fn exact(
        &mut self,
        form: &Form,
        number: &Number,
        bits: u32,
        signed: bool,
        known: &Constraints,
    ) -> (Form, Range) {
        let view = number.view(bits, signed);
        let fitted = |domain: &Self, form: &Form| {
            let (low, high) = known.bounds(&domain.symbols, form);
            // Two integers that are congruent and closer than the modulus are equal.
            let shift = (high - view.0) >> bits << bits;
            let (low, high) = (low - shift, high - shift);
            (view.1 - low < 1 << bits).then(|| (form.shifted(-shift), (low.max(view.0), high.min(view.1))))
        };
        let form = if bits >= 32 { form.modulo(bits) } else { *form };
        let earlier = self.symbols.divisions(&form.terms, bits).iter();
        let earlier = earlier.map(|division| Form::of(division.remainder).shifted(form.constant - division.constant));
        let reduced = (bits < 32).then(|| form.modulo(bits)).filter(|reduced| reduced.terms != form.terms);
        let candidates = [form].into_iter().chain(reduced).chain(earlier).chain(self.over_low_halves(&form, bits));
        let candidates = candidates.filter_map(|candidate| fitted(self, &candidate));
        if let Some(best) = candidates.min_by_key(|(_, range)| range.1 - range.0) {
            return best;
        }
        if bits >= 32 && self.is_room(&form) {
            self.trusts_index = true;
            return (form, (if signed { view.0 } else { 0 }, known.bounds(&self.symbols, &form).1));
        }
        (Form::of(self.symbols.divide(&form, bits, signed).remainder), view)
    }

    /// Whether it is a buffer's size less an index that a context keeps, which is taken to lie within the buffer.
    pub(super) fn is_room(&self, form: &Form) -> bool {
        let is_index = |(symbol, factor): (Symbol, i64)| {
            let meaning = &self.symbols[symbol];
            (-16..0).contains(&factor)
                && meaning.field.is_some_and(|field| !field.is_local)
                && !meaning.secret
                && meaning.range.0 >= 0
        };
        (3..=LARGEST_BUFFER).contains(&form.constant) && form.terms.len() == 1 && form.terms.iter().all(is_index)
    }

    /// The word as an unsigned 64-bit integer, such as a length.
    pub fn as_integer(&mut self, word: &Word, known: &Constraints) -> (Option<Form>, Range) {
        let number = word.number.resize(64);
        match self.form(word, 64, known) {
            Some(form) => {
                let (form, range) = self.exact(&form, &number, 64, false, known);
                (Some(form), (range.0, range.1.max(range.0)))
            }
            None => (None, number.unsigned()),
        }
    }

    /// The word with a form, which is a new symbol if it had none.
    pub fn named(&mut self, mut word: Word) -> Word {
        if word.has_form() || word.number.span() == 0 {
            return word;
        }
        let mut meaning = Meaning { secret: word.is_secret(), ..Meaning::default() };
        let place = self.sets.sole(&word.provenance).filter(|place| self[place.object].is_single);
        // With no bound at all, no offset says which part of the library's data it points into.
        let place = place.filter(|place| place.object != ObjectId::DATA || place.offsets != Offsets::ANY);
        if let (Certainty::Pointer, Some(place)) = (word.provenance.certainty, place) {
            let Offsets { low, high, stride } = place.offsets;
            let origin = [low, high, 0].into_iter().find(|end| end.abs() < 1 << 52).unwrap_or(0);
            let mut form = Some(Form::of(self[place.object].base).shifted(origin as i128));
            if stride > 0 {
                let steps = |end: i64| ((end - origin) as i128).clamp(-LONGEST, LONGEST) / stride as i128;
                meaning.range = (steps(low), steps(high));
                form = form.and_then(|form| form.plus(&Form::of(self.symbols.fresh(meaning)), stride as i64));
            }
            self.set_form(&mut word, form, 64);
            return word;
        }
        let bits = word.number.wraps_at().unwrap_or(64);
        let is_plain = word.provenance.is_none() && !word.number.may_be_address();
        let stride = if is_plain { word.number.stride().min(1 << 16) as i128 } else { 1 };
        let residue = word.number.ones as i128 % stride;
        let (low, high) = word.number.nearest_zero(bits);
        meaning.range = ((low - residue) / stride, (high - residue) / stride);
        meaning.provenance = if word.provenance.is_none() && !is_plain { Provenance::ESCAPED } else { word.provenance };
        let form = Form::of(self.symbols.fresh(meaning)).times(stride as i64).map(|form| form.shifted(residue));
        self.set_form(&mut word, form, bits);
        word
    }

    /// Notes that a word with one symbol of its own came from a field.
    pub fn set_field(&mut self, word: &Word, field: Field) {
        let terms = *self.symbols.terms(word.linear.terms);
        let own = terms.iter().last().filter(|_| terms.len() == 1 + word.provenance.is_pointer() as usize);
        if let Some((symbol, _)) = own {
            self.symbols[symbol].field.get_or_insert(field);
        }
    }

    pub fn field_of(&self, word: &Word) -> Option<Field> {
        self.symbols.field(self.symbols.terms(word.linear.terms))
    }

    /// The word with all that its form and the constraints say of it.
    pub fn refined(&mut self, word: &Word, known: &Constraints) -> Word {
        let (mut word, bits) = (*word, word.linear.bits as u32);
        if bits == 0 || word.number.maybe > mask(bits) {
            return word;
        }
        let form = self.stored_form(&word);
        if word.is_secret() && !self.symbols.is_secret(&form.terms) {
            word.number = word.number.with_secret(0);
        }
        if word.provenance.is_pointer() && form.terms.len() == 1 && word.provenance.moved.stride == 0 {
            return word;
        }
        if bits == 64 {
            self.resolve(&mut word, &form, known);
        }
        if !word.provenance.is_pointer() {
            word.number = self.bounded(&word.number.resize(bits), &form, bits, known);
            self.drop_if_small(&mut word);
        }
        if word.number.span() == 0 { word.number.into() } else { word }
    }

    /// The low bits of a word, as far as the constraints bound them.
    pub fn refined_low(&mut self, word: &Word, bits: u32, known: &Constraints) -> Number {
        let number = word.number.resize(bits);
        if !word.has_form() || word.provenance.is_pointer() {
            return number;
        }
        self.form(word, bits, known).map_or(number, |form| self.bounded(&number, &form, bits, known))
    }

    fn bounded(&self, number: &Number, form: &Form, bits: u32, known: &Constraints) -> Number {
        let remainders = self.symbols.divisions(&form.terms, bits).iter();
        let remainders =
            remainders.map(|division| Form::of(division.remainder).shifted(form.constant - division.constant));
        let narrow =
            |number: Number, form: Form| number.within(bits, known.bounds(&self.symbols, &form)).unwrap_or(number);
        remainders.chain(self.over_low_halves(form, bits)).fold(narrow(*number, *form), narrow)
    }

    /// A congruent sum in which each `int` argument is its low half, since that is what the code has compared.
    fn over_low_halves(&self, form: &Form, bits: u32) -> Option<Form> {
        let is_plain = bits == 32 && form.terms.len() == 1 && form.terms.iter().all(|(_, factor)| factor == 1);
        (bits <= 32 && !is_plain).then_some(())?;
        let mut sum = None;
        for (symbol, factor) in form.terms.iter() {
            if let Some(division) = self.symbols.divisions(&Form::of(symbol).terms, 32).first() {
                let low_half = Form::of(division.remainder).shifted(-division.constant);
                sum = Some(sum.unwrap_or(*form).plus(&low_half.minus(&Form::of(symbol))?, factor)?);
            }
        }
        sum
    }

    pub(super) fn drop_if_small(&self, word: &mut Word) {
        let is_kept = match word.provenance.certainty {
            Certainty::Either => word.number.may_be_address(),
            Certainty::Distance => {
                word.number.may_be_address() || (word.number.span() > 0 && self.is_real(&word.provenance))
            }
            _ => true,
        };
        if !is_kept {
            word.provenance = Provenance::NONE;
        }
    }

    /// The symbols of a form that may be the pointer to which the rest is added. None if that is not clear.
    pub fn bases(&self, form: &Form) -> Option<smallvec::SmallVec<[Symbol; 2]>> {
        let (mut best, mut found) = (0, smallvec::SmallVec::<[Symbol; 2]>::new());
        for (symbol, factor) in form.terms.iter() {
            let provenance = &self.symbols[symbol].provenance;
            if provenance.is_none() {
                continue;
            }
            let is_real = self.is_real(provenance);
            if is_real && (factor != 1 || provenance.certainty == Certainty::Distance) {
                return None;
            }
            let rank = 1 + is_real as u8 + provenance.is_pointer() as u8;
            if factor == 1 && rank >= best {
                found.truncate(if rank > best { 0 } else { found.len() });
                found.push(symbol);
                best = rank;
            }
        }
        Some(found)
    }

    /// A form knows which pointer is left in `a + (b - a)`, and its constraints bound the offset.
    fn resolve(&mut self, word: &mut Word, form: &Form, known: &Constraints) {
        let Some(bases) = self.bases(form) else { return };
        if form.terms.len() == 1
            && bases.len() == 1
            && word.provenance.moved.stride == 0
            && !word.provenance.is_none()
            && word.provenance.certainty != Certainty::Distance
        {
            return;
        }
        // The library's base cancels in the distance from a constant to a variable, which still leads out of the constants.
        let is_in_library = self.sets.sole(&word.provenance).is_some_and(|place| place.object == ObjectId::DATA);
        if bases.is_empty() && is_in_library && word.provenance.certainty == Certainty::Distance {
            return;
        }
        let is_aligned =
            form.terms.iter().any(|(symbol, factor)| factor > 0 && self.symbols[symbol].is_rounded_pointer);
        if is_aligned && !bases.iter().any(|&base| self.is_real(&self.symbols[base].provenance)) {
            return;
        }
        let mut resolved = Provenance::NONE;
        for &base in &bases {
            let Some(offset) = form.minus(&Form::of(base)) else { return };
            let mut range = known.bounds(&self.symbols, &offset);
            for division in self.symbols.divisions(&offset.terms, 64) {
                let other = known
                    .bounds(&self.symbols, &Form::of(division.remainder).shifted(offset.constant - division.constant));
                range = if other.1 - other.0 < range.1 - range.0 { other } else { range };
            }
            let offsets = match offset.as_constant() {
                Some(constant) => Number::constant(constant as u64).as_index(),
                None => Offsets::of_index(range, offset.terms.common_factor()),
            };
            resolved = self.unite(&resolved, &self.symbols[base].provenance.moved_by(&offsets));
        }
        if resolved.set == word.provenance.set && word.provenance.certainty != Certainty::Distance {
            word.provenance.moved = resolved.moved.meet(&word.provenance.moved);
        } else if !(resolved.is_none() && word.provenance.is_pointer()) {
            word.provenance = resolved;
        }
    }

    /// The value, if a secret decides which of its possibilities it takes.
    pub fn tainted(&self, word: &Word, trail: Trail) -> Word {
        let mut varying = u64::MAX;
        if let (Certainty::Pointer, Some(place)) = (word.provenance.certainty, self.sets.sole(&word.provenance))
            && self[place.object].is_single
        {
            varying = if place.offsets.stride == 0 { 0 } else { u64::MAX << place.offsets.stride.trailing_zeros() };
        }
        if varying & word.number.unknown() == 0 {
            return *word;
        }
        let trail = word.secrecy().unwrap_or(trail);
        Word { trail, provenance: word.provenance, ..word.number.with_secret(word.number.secret | varying).into() }
    }

    fn joined_provenance(&mut self, one: &Word, two: &Word) -> Provenance {
        let (pointer, other) = if one.provenance.is_none() { (two, one) } else { (one, two) };
        if !other.provenance.is_none() || pointer.provenance.is_none() {
            return self.unite(&one.provenance, &two.provenance);
        }
        if other.number.may_be_address() {
            return self.unite(&pointer.provenance, &Provenance::ESCAPED);
        }
        let least = if other.number.maybe == 0 { Certainty::Nullable } else { Certainty::Either };
        pointer.provenance.with(pointer.provenance.certainty.max(least))
    }

    pub fn join(&mut self, one: &Word, two: &Word) -> Word {
        if one == two {
            return *one;
        }
        let number = one.number.join(&two.number);
        let stays_public = |word: &Word| word.is_public_pointer || !word.is_secret();
        Word {
            number,
            provenance: self.joined_provenance(one, two),
            linear: if one.linear == two.linear { one.linear } else { Linear::default() },
            trail: if one.is_secret() { one.trail } else { two.trail },
            is_public_pointer: number.is_secret() && stays_public(one) && stays_public(two),
        }
    }

    /// Of the values on two paths. What each path knows of a form is used before the form is lost.
    pub fn join_paths(&mut self, one: (&Word, &Constraints), two: (&Word, &Constraints)) -> Word {
        if one.0.linear == two.0.linear {
            return self.join(one.0, two.0);
        }
        let (one, two) = (self.refined(one.0, one.1), self.refined(two.0, two.1));
        self.join(&one, &two)
    }

    /// An argument that is not known to be a pointer still is the base of both `p + 1` and `p + 2`.
    fn named_from_shared_base(&mut self, mut joined: Word, arms: [(&Word, &Constraints); 2]) -> Option<Word> {
        (joined.provenance.certainty == Certainty::Either && self.is_real(&joined.provenance)).then_some(())?;
        let [one, two] = arms.map(|(arm, path)| {
            let form = self.form(arm, 64, path)?;
            let [base] = self.bases(&form)?[..] else { return None };
            Some((base, path.bounds(&self.symbols, &form.minus(&Form::of(base))?)))
        });
        let (base, range) =
            one.zip(two).filter(|(one, two)| one.0 == two.0).map(|(one, two)| (one.0, hull(one.1, two.1)))?;
        (range.0 >= -2 * LONGEST && range.1 <= 2 * LONGEST).then_some(())?;
        let offset = self.symbols.fresh(Meaning { range, secret: joined.is_secret(), ..Meaning::default() });
        self.set_form(&mut joined, Form::of(base).plus(&Form::of(offset), 1), 64);
        Some(joined)
    }

    /// Names the join of two values, and adds to `known` how it compares with each, as a minimum is below both.
    pub fn name_choice(&mut self, joined: Word, arms: [(&Word, &Constraints); 2], known: &mut Constraints) -> Word {
        if joined.has_form() || joined.number.span() == 0 {
            return joined;
        }
        let word = self.named_from_shared_base(joined, arms).unwrap_or_else(|| self.named(joined));
        let (bits, chosen) = (word.linear.bits as u32, self.stored_form(&word));
        let signed = word.number.nearest_zero(bits).0 < 0;
        let is_offset = chosen.terms.len() > 1;
        let forms = arms.map(|(arm, path)| {
            let form = self.form(arm, bits, path)?;
            if is_offset {
                let offset = form.minus(&Form::of(chosen.terms.iter().next()?.0))?;
                let (low, high) = path.bounds(&self.symbols, &offset);
                return (low > -1 << 62 && high < 1 << 62).then_some(form);
            }
            let is_in_view = !signed || word.number.signed(bits) == word.number.nearest_zero(bits);
            (is_in_view && !word.provenance.is_pointer())
                .then(|| self.exact(&form, &arm.number.resize(bits), bits, signed, path).0)
        });
        let [Some(first), Some(second)] = forms else { return word };
        if let (Some((symbol, factor)), Some(field)) =
            (chosen.terms.iter().last(), self.symbols.field(&first.terms).or(self.symbols.field(&second.terms)))
        {
            self.symbols[symbol].field = Some(field);
            if first.terms.iter().chain(second.terms.iter()).all(|term| self.symbols.counts_bytes(term)) {
                self.symbols[symbol].shift = factor.trailing_zeros();
            }
        }
        for (own, other, path) in [(first, second, arms[1].1), (second, first, arms[0].1)] {
            let (Some(apart), Some(difference)) = (other.minus(&own), chosen.minus(&own)) else { continue };
            let (low, high) = hull((0, 0), path.bounds(&self.symbols, &apart));
            let range = (if low < -1 << 20 { -FAR } else { low }, if high > 1 << 20 { FAR } else { high });
            if difference.terms.len() > 1 && range != (-FAR, FAR) {
                let _ = known.assume(&self.symbols, &difference, range);
            }
        }
        word
    }

    /// Whether `wide` allows all that `narrow` does.
    pub fn covers(&mut self, wide: &Word, narrow: &Word) -> bool {
        if wide == narrow || (wide.is_same_value(narrow) && narrow.number.secret & !wide.number.secret == 0) {
            return true;
        }
        if (wide.has_form() && wide.linear != narrow.linear) || !wide.number.covers(&narrow.number) {
            return false;
        }
        let both = self.join(wide, narrow);
        both.provenance == wide.provenance && (both.is_public_pointer || !wide.is_public_pointer)
    }

    /// What the head of a loop must allow for, if `old` is not enough.
    pub fn widen_paths(
        &mut self,
        old: (&Word, &Constraints),
        new: (&Word, &Constraints),
        how: Widening,
    ) -> Option<Word> {
        if old.0.linear == new.0.linear {
            return (!self.covers(old.0, new.0)).then(|| self.widen(old.0, new.0, how)).filter(|wide| wide != old.0);
        }
        let new = self.refined(new.0, new.1);
        (!self.covers(old.0, &new))
            .then(|| {
                let old = self.refined(old.0, old.1);
                self.widen(&old, &new, how)
            })
            .filter(|wide| wide != old.0)
    }

    /// At least the join, and no chain of these goes on for ever.
    fn widen(&mut self, old: &Word, new: &Word, how: Widening) -> Word {
        let mut both = self.join(old, new);
        let thresholds = if how.round < 6 { how.thresholds } else { &[] };
        if both.is_secret_data() && both.number.secret & 0xff != 0 {
            let bits = if both.number.maybe >> 32 == 0 { 32 } else { 64 };
            both.number = Number::any(bits, true);
        } else if how.round == 0 {
            return both; // what is set once, as a flag is, needs no more
        } else if !old.number.covers(&both.number) {
            both.number = old.number.widen(&new.number, thresholds, how.round < 4);
        }
        if both.provenance.is_none() || old.provenance.is_none() || self.sets.covers(&old.provenance, &both.provenance)
        {
            return both;
        }
        let (before, mut places) = (self.sets.places(&old.provenance), self.sets.places(&both.provenance));
        let hull_in = |places: &Places, object| {
            places
                .iter()
                .filter(|place| place.object == object)
                .map(|place| place.offsets)
                .reduce(|all, one| all.hull(&one))
        };
        let now = places.clone();
        for place in &mut places {
            let stays_listed = place.object == ObjectId::DATA
                && place.offsets.stride == 0
                && (how.round < 3 || before.contains(place));
            if let (false, Some(was), Some(is)) =
                (stays_listed, hull_in(&before, place.object), hull_in(&now, place.object))
            {
                place.offsets = was.widen(&is, thresholds);
            }
        }
        both.provenance = self.provenance_of(places, self.sets[both.provenance.set].escaped, both.provenance.certainty);
        both
    }
}
