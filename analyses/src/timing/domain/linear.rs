//! Sums of symbols. They relate values that ranges cannot, such as `used + i` and `64 - used`.
//!
//! A symbol names one integer that the program computed, and never changes its meaning. So a value keeps its form
//! through memory and calls, and a constraint stays true for the rest of the path.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::constraints::Proofs;
use super::number::Range;
use super::objects::ObjectId;
use super::pointers::Provenance;

const MOST_TERMS: usize = 6;
const LARGEST_FACTOR: i64 = 1 << 36;
const MOST_LEMMAS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Symbol(u32);

/// Symbols with their factors, in the order of the symbols.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Terms {
    count: u8,
    symbols: [Symbol; MOST_TERMS],
    factors: [i64; MOST_TERMS],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TermsId(u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Form {
    pub terms: Terms,
    pub constant: i128,
}

impl Terms {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Symbol, i64)> + '_ {
        (0..self.len()).map(|index| (self.symbols[index], self.factors[index]))
    }

    pub fn len(&self) -> usize {
        self.count as usize
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn factor(&self, symbol: Symbol) -> i64 {
        self.iter().find(|term| term.0 == symbol).map_or(0, |term| term.1)
    }

    fn push(&mut self, symbol: Symbol, factor: i64) -> Option<()> {
        if factor != 0 {
            (self.len() < MOST_TERMS && factor.unsigned_abs() <= LARGEST_FACTOR as u64).then_some(())?;
            (self.symbols[self.count as usize], self.factors[self.count as usize]) = (symbol, factor);
            self.count += 1;
        }
        Some(())
    }

    /// `times * self + other_times * other`, unless that is too long.
    pub fn combine(&self, times: i64, other: &Self, other_times: i64) -> Option<Self> {
        let (mut sum, mut left, mut right) = (Self::default(), 0, 0);
        while left < self.len() || right < other.len() {
            let next =
                |terms: &Self, index: usize| if index < terms.len() { terms.symbols[index] } else { Symbol(u32::MAX) };
            let (own, theirs) = (next(self, left), next(other, right));
            let mut factor = 0i64;
            if own <= theirs {
                factor = self.factors[left].checked_mul(times)?;
                left += 1;
            }
            if theirs <= own {
                factor = factor.checked_add(other.factors[right].checked_mul(other_times)?)?;
                right += 1;
            }
            sum.push(own.min(theirs), factor)?;
        }
        Some(sum)
    }

    fn map(&self, change: impl Fn(i64) -> i64) -> Self {
        let mut changed = Self::default();
        for (symbol, factor) in self.iter() {
            changed.push(symbol, change(factor));
        }
        changed
    }

    pub fn common_factor(&self) -> i64 {
        self.iter().fold(0, |common, (_, factor)| gcd(common, factor))
    }

    /// The terms with no common factor and a positive first one, and what they were divided by.
    pub fn normalised(&self) -> (Self, i64) {
        let divisor = self.common_factor().max(1) * if self.factors[0] < 0 { -1 } else { 1 };
        (if divisor == 1 { *self } else { self.map(|factor| factor / divisor) }, divisor)
    }

    pub fn negated(&self) -> Self {
        self.map(|factor| -factor)
    }
}

impl Form {
    pub fn constant(constant: i128) -> Self {
        Self { terms: Terms::default(), constant }
    }

    pub fn of(symbol: Symbol) -> Self {
        let mut form = Self::default();
        form.terms.push(symbol, 1);
        form
    }

    pub fn as_constant(&self) -> Option<i128> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub fn plus(&self, other: &Self, times: i64) -> Option<Self> {
        let constant = self.constant.checked_add(other.constant.checked_mul(times as i128)?)?;
        (constant.unsigned_abs() < 1 << 110).then_some(())?;
        let terms = if other.terms.is_empty() { self.terms } else { self.terms.combine(1, &other.terms, times)? };
        Some(Self { terms, constant })
    }

    pub fn minus(&self, other: &Self) -> Option<Self> {
        self.plus(other, -1)
    }

    pub fn times(&self, factor: i64) -> Option<Self> {
        Self::default().plus(self, factor)
    }

    pub fn shifted(mut self, by: i128) -> Self {
        self.constant += by;
        self
    }

    /// The congruent form with the smallest factors and constant.
    pub fn modulo(&self, bits: u32) -> Self {
        let nearest = |value: i64| value << (64 - bits) >> (64 - bits);
        let terms = if bits == 64 { self.terms } else { self.terms.map(nearest) };
        Self { terms, constant: nearest(self.constant as i64) as i128 }
    }
}

pub fn gcd(one: i64, two: i64) -> i64 {
    let (mut one, mut two) = (one.unsigned_abs(), two.unsigned_abs());
    while two != 0 {
        (one, two) = (two, one % two);
    }
    one as i64
}

/// Where a number was read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub object: ObjectId,
    pub start: i64,
    pub end: i64,
    /// A variable of the function that read it, and not a field of a context.
    pub is_local: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Meaning {
    pub range: Range,
    pub secret: bool,
    pub provenance: Provenance,
    /// It is the upper or lower part of what may be a pointer, so a multiple of it may be that one aligned or untagged.
    pub is_rounded_pointer: bool,
    pub field: Option<Field>,
    /// For a count of bytes that was divided by a power of two, that power.
    pub shift: u32,
    /// Forms that are zero, which tie a value to its quotient and remainder.
    pub lemmas: SmallVec<[u32; 2]>,
}

/// `dividend = 2^bits * quotient + remainder`, where the remainder is taken signed or unsigned.
#[derive(Clone, Copy)]
pub struct Division {
    pub constant: i128,
    pub signed: bool,
    pub quotient: Symbol,
    pub remainder: Symbol,
}

pub struct Symbols {
    meanings: Vec<Meaning>,
    terms: Vec<Terms>,
    ids: FxHashMap<Terms, TermsId>,
    /// For each symbol, the terms that are that symbol alone.
    alone: Vec<TermsId>,
    lemmas: Vec<Form>,
    divisions: FxHashMap<(Terms, u32), SmallVec<[Division; 1]>>,
    pub(super) proofs: Proofs,
}

impl Default for Symbols {
    fn default() -> Self {
        let (ids, divisions, proofs) = Default::default();
        Self { meanings: vec![], terms: vec![Terms::default()], ids, alone: vec![], lemmas: vec![], divisions, proofs }
    }
}

impl Symbols {
    pub fn fresh(&mut self, meaning: Meaning) -> Symbol {
        let symbol = Symbol(self.meanings.len() as u32);
        self.meanings.push(meaning);
        self.alone.push(TermsId(self.terms.len() as u32));
        self.terms.push(Form::of(symbol).terms);
        symbol
    }

    /// All that are made from now on are at least this.
    pub fn next(&self) -> Symbol {
        Symbol(self.meanings.len() as u32)
    }

    pub fn count(&self) -> usize {
        self.terms.len()
    }

    pub fn intern(&mut self, terms: &Terms) -> TermsId {
        match (terms.count, terms.factors[0]) {
            (0, _) => TermsId(0),
            (1, 1) => self.alone[terms.symbols[0].0 as usize],
            _ => *self.ids.entry(*terms).or_insert_with(|| {
                self.terms.push(*terms);
                TermsId(self.terms.len() as u32 - 1)
            }),
        }
    }

    pub fn terms(&self, id: TermsId) -> &Terms {
        &self.terms[id.0 as usize]
    }

    pub fn lemmas(&self, symbol: Symbol) -> impl Iterator<Item = &Form> {
        self[symbol].lemmas.iter().map(|&index| &self.lemmas[index as usize])
    }

    pub fn is_secret(&self, terms: &Terms) -> bool {
        terms.iter().any(|(symbol, _)| self[symbol].secret)
    }

    pub fn field(&self, terms: &Terms) -> Option<Field> {
        terms.iter().find_map(|(symbol, _)| self[symbol].field)
    }

    /// Whether a term is a count of bytes, perhaps rounded to whole blocks, rather than an index of larger elements.
    pub fn counts_bytes(&self, (symbol, factor): (Symbol, i64)) -> bool {
        factor == 1 || Some(factor) == 1i64.checked_shl(self[symbol].shift)
    }

    /// The divisions made so far of forms with these terms.
    pub fn divisions(&self, terms: &Terms, bits: u32) -> &[Division] {
        self.divisions.get(&(*terms, bits)).map_or(&[], |known| known)
    }

    /// The same dividend always gets the same symbols, so a test of `x & 63` also tells of the next `x & 63`.
    pub fn divide(&mut self, dividend: &Form, bits: u32, signed: bool) -> Division {
        let wanted = |known: &&Division| known.constant == dividend.constant && known.signed == signed;
        if let Some(known) = self.divisions(&dividend.terms, bits).iter().find(wanted) {
            return *known;
        }
        let (mut low, mut high) = (dividend.constant, dividend.constant);
        for (symbol, factor) in dividend.terms.iter() {
            let ends = [self[symbol].range.0, self[symbol].range.1].map(|end| end * factor as i128);
            (low, high) = (low + ends[0].min(ends[1]), high + ends[0].max(ends[1]));
        }
        let least = if signed { -1i128 << (bits - 1) } else { 0 };
        let (secret, field) = (self.is_secret(&dividend.terms), self.field(&dividend.terms));
        let is_pointer = |meaning: &Meaning| meaning.is_rounded_pointer || !meaning.provenance.is_none();
        let may_be_pointer = dividend.terms.iter().any(|(symbol, factor)| factor == 1 && is_pointer(&self[symbol]));
        let mut part = |range: Range| {
            let is_rounded_pointer = may_be_pointer && range.1 >> 32 != 0;
            self.fresh(Meaning { range, secret, field, is_rounded_pointer, ..Meaning::default() })
        };
        let (quotient, remainder) =
            (part(((low - least) >> bits, (high - least) >> bits)), part((least, least + (1 << bits) - 1)));
        self[quotient].shift = bits;
        let lemma = || dividend.plus(&Form::of(quotient), -1 << bits)?.minus(&Form::of(remainder));
        if let Some(lemma) = (bits < 32).then(lemma).flatten() {
            for (symbol, _) in lemma.terms.iter() {
                let known = &mut self.meanings[symbol.0 as usize].lemmas;
                if known.len() == MOST_LEMMAS {
                    known.remove(1);
                }
                known.push(self.lemmas.len() as u32);
            }
            self.lemmas.push(lemma);
        }
        let division = Division { constant: dividend.constant, signed, quotient, remainder };
        self.divisions.entry((dividend.terms, bits)).or_default().push(division);
        division
    }
}

impl std::ops::Index<Symbol> for Symbols {
    type Output = Meaning;

    fn index(&self, symbol: Symbol) -> &Meaning {
        &self.meanings[symbol.0 as usize]
    }
}

impl std::ops::IndexMut<Symbol> for Symbols {
    fn index_mut(&mut self, symbol: Symbol) -> &mut Meaning {
        &mut self.meanings[symbol.0 as usize]
    }
}
