//! What the branches on a path say about symbols, and the bounds that follow.
//!
//! A bound comes from adding inequalities so that symbols cancel (Fourier-Motzkin elimination, a few steps deep).

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use smallvec::SmallVec;

use super::linear::{Form, Symbol, Symbols, Terms, gcd};
use super::number::{Range, hull};

/// Stands for no bound.
pub const FAR: i128 = 1 << 112;
const DEPTH: usize = 3;
const MOST_PROOFS: usize = 512;
const MOST_TRIES: u32 = 40;
const MOST_RANGES: usize = 96;
const MOST_RELATIONS: usize = 32;

/// Normalised terms lie in a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Relation {
    terms: Terms,
    range: Range,
}

/// Cheap to clone. Forgetting any of it is sound.
#[derive(Clone, Debug, Default)]
pub struct Constraints {
    ranges: Rc<Vec<(Symbol, Range)>>,
    relations: Rc<Vec<Relation>>,
    /// Forms that are not zero.
    nonzero: Rc<Vec<Form>>,
    /// The same only for constraints that prove the same.
    version: u64,
}

/// The latest bounds, since the accesses of a block mostly differ by a constant.
#[derive(Default)]
pub struct Proofs {
    versions: Cell<u64>,
    bounds: RefCell<FxHashMap<(u64, Terms), i128>>,
}

impl Proofs {
    fn new_version(&self) -> u64 {
        self.versions.set(self.versions.get() + 1);
        self.versions.get()
    }
}

/// The range of `x`, given that of `divisor * x`.
fn divided((low, high): Range, divisor: i128) -> Range {
    let (low, high, divisor) = if divisor < 0 { (-high, -low, -divisor) } else { (low, high, divisor) };
    if divisor == 1 {
        return (low, high);
    }
    (
        if low <= -FAR { -FAR } else { -(-low).div_euclid(divisor) },
        if high >= FAR { FAR } else { high.div_euclid(divisor) },
    )
}

/// The oldest are about the callers' arguments, and the newest about the code at hand.
fn push_bounded<T: Clone>(list: &mut Rc<Vec<T>>, item: T, most: usize) {
    let list = Rc::make_mut(list);
    if list.len() >= most {
        list.remove(most / 2);
    }
    list.push(item);
}

impl Constraints {
    fn range(&self, symbols: &Symbols, symbol: Symbol) -> Range {
        self.ranges.iter().find(|known| known.0 == symbol).map_or(symbols[symbol].range, |known| known.1)
    }

    pub fn bounds(&self, symbols: &Symbols, form: &Form) -> Range {
        if form.terms.is_empty() {
            return (form.constant, form.constant);
        }
        (
            form.constant - self.greatest(symbols, &form.terms.negated()),
            form.constant + self.greatest(symbols, &form.terms),
        )
    }

    pub fn proves_not_negative(&self, symbols: &Symbols, form: &Form) -> bool {
        form.constant >= self.greatest(symbols, &form.terms.negated())
    }

    fn greatest(&self, symbols: &Symbols, terms: &Terms) -> i128 {
        let prove = || self.eliminate(symbols, terms, &mut SmallVec::new(), &mut { MOST_TRIES });
        if self.relations.is_empty() && terms.iter().all(|(symbol, _)| symbols[symbol].lemmas.is_empty()) {
            return prove();
        }
        let mut proofs = symbols.proofs.bounds.borrow_mut();
        if proofs.len() == MOST_PROOFS {
            proofs.clear();
        }
        *proofs.entry((self.version, *terms)).or_insert_with(prove)
    }

    fn eliminate<'a>(
        &'a self,
        symbols: &'a Symbols,
        terms: &Terms,
        used: &mut SmallVec<[&'a Terms; DEPTH]>,
        tries: &mut u32,
    ) -> i128 {
        let end = |(symbol, factor): (Symbol, i64)| {
            let (low, high) = self.range(symbols, symbol);
            (factor as i128).saturating_mul(if factor > 0 { high } else { low }).clamp(-FAR, FAR)
        };
        let mut best: i128 = terms.iter().map(end).sum();
        if used.len() == DEPTH || terms.is_empty() {
            return best;
        }
        for (symbol, factor) in terms.iter().rev() {
            let relations = self.relations.iter().rev().map(|relation| (&relation.terms, relation.range));
            let lemmas = symbols.lemmas(symbol).map(|lemma| (&lemma.terms, (-lemma.constant, -lemma.constant)));
            for (known, range) in relations.chain(lemmas) {
                let theirs = known.factor(symbol);
                if theirs == 0 || used.iter().any(|earlier| std::ptr::eq(*earlier, known)) {
                    continue;
                }
                // times * terms = rest + weight * known, and `rest` is without the symbol.
                let common = gcd(factor, theirs);
                let (times, weight) = (theirs.abs() / common, factor / common * theirs.signum());
                let limit = if weight > 0 { range.1 } else { range.0 };
                let Some(rest) = (limit.abs() < 1 << 72).then(|| terms.combine(times, known, -weight)).flatten() else {
                    continue;
                };
                // A quotient's only way to a bound is its dividend, however long that is.
                let is_quotient = terms.len() == 1 && used.is_empty() && range.0 == range.1;
                if (rest.len() > terms.len() + 1 && !is_quotient) || (*tries == 0 && !rest.is_empty()) {
                    continue;
                }
                *tries = tries.saturating_sub(1);
                used.push(known);
                let bound = self.eliminate(symbols, &rest, used, tries);
                used.pop();
                if bound < FAR / 2 {
                    best = best.min((bound + weight as i128 * limit).div_euclid(times as i128));
                }
            }
        }
        let common = terms.common_factor() as i128;
        if common > 1 { best - best.rem_euclid(common) } else { best }
    }

    /// Adds that `form` lies in `range`. False if it cannot.
    #[must_use]
    pub fn assume(&mut self, symbols: &Symbols, form: &Form, range: Range) -> bool {
        let moved = |end: i128| if end.abs() >= FAR { end } else { end - form.constant };
        if form.terms.is_empty() {
            return range.0 <= form.constant && form.constant <= range.1;
        }
        let (terms, divisor) = form.terms.normalised();
        let wanted = divided((moved(range.0), moved(range.1)), divisor as i128);
        let known = self.bounds(symbols, &Form { terms, constant: 0 });
        if wanted.0.max(known.0) > wanted.1.min(known.1) {
            return false;
        }
        if wanted.0 > known.0 || wanted.1 < known.1 {
            self.record(symbols, terms, wanted);
        }
        true
    }

    /// Adds that `form` is not negative, where that is known to be possible.
    pub fn require(&mut self, symbols: &Symbols, form: &Form) {
        let _ = self.assume(symbols, form, (0, FAR));
    }

    /// Keeps the bounds that the relations now give each symbol of a form, since ranges outlast relations.
    pub fn keep_ranges(&mut self, symbols: &Symbols, form: &Form) {
        for (symbol, _) in form.terms.iter() {
            let (alone, before) = (Form::of(symbol), self.range(symbols, symbol));
            let range = self.bounds(symbols, &alone);
            if range != before {
                self.record(symbols, alone.terms, range);
            }
        }
    }

    fn record(&mut self, symbols: &Symbols, terms: Terms, range: Range) {
        self.version = symbols.proofs.new_version();
        let met = |old: Range| (old.0.max(range.0), old.1.min(range.1));
        if let (1, Some((symbol, _))) = (terms.len(), terms.iter().next()) {
            match self.ranges.iter().position(|known| known.0 == symbol) {
                Some(index) => Rc::make_mut(&mut self.ranges)[index].1 = met(self.ranges[index].1),
                None => push_bounded(&mut self.ranges, (symbol, met(symbols[symbol].range)), MOST_RANGES),
            }
            return;
        }
        match self.relations.iter().position(|known| known.terms == terms) {
            Some(index) => Rc::make_mut(&mut self.relations)[index].range = met(self.relations[index].range),
            None => push_bounded(&mut self.relations, Relation { terms, range }, MOST_RELATIONS),
        }
    }

    /// Forgets all about other symbols. Bounds that were proved with it stay true, so the version stays.
    pub fn retain(&mut self, is_kept: impl Fn(Symbol) -> bool) {
        let are_kept = |terms: &Terms| terms.iter().all(|(symbol, _)| is_kept(symbol));
        if !self.ranges.iter().all(|known| is_kept(known.0)) {
            Rc::make_mut(&mut self.ranges).retain(|known| is_kept(known.0));
        }
        if !self.relations.iter().all(|known| are_kept(&known.terms)) {
            Rc::make_mut(&mut self.relations).retain(|known| are_kept(&known.terms));
        }
    }

    pub fn excludes_zero(&self, form: &Form) -> bool {
        self.nonzero.iter().any(|known| known == form || Some(*known) == form.times(-1))
    }

    /// False if it must be zero.
    #[must_use]
    pub fn assume_nonzero(&mut self, symbols: &Symbols, form: &Form) -> bool {
        match self.bounds(symbols, form) {
            (0, _) => self.assume(symbols, form, (1, FAR)),
            (_, 0) => self.assume(symbols, form, (-FAR, -1)),
            (low, high) => {
                if low < 0 && high > 0 && !self.excludes_zero(form) {
                    push_bounded(&mut self.nonzero, *form, 8);
                }
                true
            }
        }
    }

    /// What holds on both paths.
    pub fn join(&self, other: &Self, symbols: &Symbols) -> Self {
        let mut both = self.clone();
        if self.version != other.version {
            both.version = symbols.proofs.new_version();
        }
        if !Rc::ptr_eq(&self.ranges, &other.ranges) {
            let joined = self.ranges.iter().filter_map(|&(symbol, range)| {
                let range = hull(range, other.range(symbols, symbol));
                (range != symbols[symbol].range).then_some((symbol, range))
            });
            both.ranges = Rc::new(joined.collect());
        }
        if !Rc::ptr_eq(&self.relations, &other.relations) {
            let mut relations: Vec<Relation> = vec![];
            for (own, rest) in [(self, other), (other, self)] {
                for relation in own.relations.iter() {
                    if relations.len() < MOST_RELATIONS && relations.iter().all(|known| known.terms != relation.terms) {
                        relations.extend(rest.weakened(relation, symbols));
                    }
                }
            }
            both.relations = Rc::new(relations);
        }
        if !Rc::ptr_eq(&self.nonzero, &other.nonzero) {
            both.nonzero = Rc::new(self.nonzero.iter().filter(|form| other.nonzero.contains(form)).copied().collect());
        }
        both
    }

    /// As much of another path's relation as holds on this one.
    fn weakened(&self, relation: &Relation, symbols: &Symbols) -> Option<Relation> {
        if self.relations.contains(relation) {
            return Some(*relation);
        }
        let (low, high) = hull(relation.range, self.bounds(symbols, &Form { terms: relation.terms, constant: 0 }));
        let range = (if low < -1 << 30 { -FAR } else { low }, if high > 1 << 30 { FAR } else { high });
        (range != (-FAR, FAR)).then_some(Relation { terms: relation.terms, range })
    }
}

#[cfg(test)]
mod tests {
    use super::super::linear::Meaning;
    use super::*;

    #[test]
    fn an_index_below_the_room_left_stays_in_the_buffer() {
        let mut symbols = Symbols::default();
        let [used, index, length] =
            [(); 3].map(|()| Form::of(symbols.fresh(Meaning { range: (0, 1 << 40), ..Meaning::default() })));
        let mut known = Constraints::default();
        known.require(&symbols, &Form::constant(64).minus(&used).unwrap().minus(&length).unwrap());
        known.require(&symbols, &length.minus(&index).unwrap().shifted(-1));
        assert_eq!(known.bounds(&symbols, &used.plus(&index, 1).unwrap()), (0, 63));
    }

    #[test]
    fn what_is_left_after_whole_blocks_is_less_than_a_block() {
        let mut symbols = Symbols::default();
        let length = Form::of(symbols.fresh(Meaning { range: (0, 1 << 40), ..Meaning::default() }));
        let blocks = Form::of(symbols.divide(&length, 4, false).quotient);
        assert_eq!(Constraints::default().bounds(&symbols, &length.plus(&blocks, -16).unwrap()), (0, 15));
    }
}
