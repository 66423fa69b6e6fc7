//! Decides comparisons, and adds what follows from them to a path's constraints.

use smallvec::SmallVec;

use super::Domain;
use super::constraints::{Constraints, FAR};
use super::linear::Form;
use super::number::Number;
use super::objects::ObjectId;
use super::pointers::{Certainty, Place};
use super::word::Word;
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::Space;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Equal,
    /// `left + gap <= right`
    Below {
        signed: bool,
        gap: u8,
    },
}

/// A comparison of two words.
#[derive(Clone, Debug)]
pub struct Test {
    pub relation: Relation,
    pub bits: u32,
    pub outcome: Option<bool>,
    pub secrecy: Option<Trail>,
    /// Zero if the two are equal, or not negative if the left is below.
    pub difference: Option<Form>,
    /// Multiples of 2^`bits`: by how much an operand's form differs from the symbol for its wrapped value.
    wraps: SmallVec<[Form; 1]>,
}

fn only_multiple((low, high): (i128, i128), bits: u32) -> Option<Option<i128>> {
    let last = high >> bits << bits;
    (last - (1 << bits) < low).then_some((last >= low).then_some(last))
}

fn decide(relation: Relation, one: &Number, two: &Number, bits: u32) -> Option<bool> {
    let Relation::Below { signed, gap } = relation else {
        let conflict = one.ones & !two.maybe != 0 || two.ones & !one.maybe != 0;
        if conflict || one.within(bits, two.nearest_zero(bits)).is_none() {
            return Some(false);
        }
        return (one.span() == 0 && two.span() == 0).then_some(true);
    };
    let (left, right, gap) = (one.view(bits, signed), two.view(bits, signed), gap as i128);
    if left.1 + gap <= right.0 { Some(true) } else { (left.0 + gap > right.1).then_some(false) }
}

impl Domain {
    pub fn compare(&mut self, left: &Word, right: &Word, relation: Relation, bits: u32, known: &Constraints) -> Test {
        let (one, two) = (left.number.resize(bits), right.number.resize(bits));
        let outcome = decide(relation, &one, &two, bits);
        let mut test = Test { relation, bits, outcome, secrecy: None, difference: None, wraps: SmallVec::new() };
        if test.outcome.is_none() && bits == 64 && relation == Relation::Equal && self.are_apart(left, right) {
            test.outcome = Some(false);
        }
        if test.outcome.is_some() {
            return test;
        }
        if let (Some(first), Some(second)) = (self.form(left, bits, known), self.form(right, bits, known)) {
            test.difference = self.difference(&mut test, [(first, one), (second, two)], known);
        }
        if let Some(difference) = &test.difference {
            let (low, high) = known.bounds(&self.symbols, difference);
            test.outcome = match relation {
                Relation::Equal if low > 0 || high < 0 || known.excludes_zero(difference) => Some(false),
                Relation::Equal if difference.constant % difference.terms.common_factor().max(1) as i128 != 0 => {
                    Some(false)
                }
                Relation::Equal => (low == high).then_some(true),
                Relation::Below { .. } => {
                    if low >= 0 {
                        Some(true)
                    } else {
                        (high < 0).then_some(false)
                    }
                }
            };
            if test.outcome.is_some() || !self.symbols.is_secret(&difference.terms) {
                return test; // secrets may cancel, as in `start + i != start + n`
            }
        }
        let tests_sign =
            matches!(relation, Relation::Below { signed: true, gap } if [one, two][gap as usize].maybe == 0);
        let tests_null = relation == Relation::Equal
            && bits == 64
            && two.maybe == 0
            && left.is_public_pointer
            && left.provenance.is_pointer();
        let telling = if tests_sign {
            1 << (bits - 1)
        } else if tests_null {
            0
        } else {
            u64::MAX
        };
        test.secrecy = [(one, left), (two, right)]
            .iter()
            .find(|(number, _)| number.secret & telling != 0)
            .map(|(_, word)| word.trail);
        test
    }

    /// A form that is zero if the two are equal, or not negative if the left is below, even where that is decided.
    pub fn slack(
        &mut self,
        left: &Word,
        right: &Word,
        relation: Relation,
        bits: u32,
        known: &Constraints,
    ) -> Option<Form> {
        let mut test = Test { relation, bits, outcome: None, secrecy: None, difference: None, wraps: SmallVec::new() };
        let [left, right] = [left, right].map(|word| Some((self.form(word, bits, known)?, word.number.resize(bits))));
        self.difference(&mut test, [left?, right?], known)
    }

    /// Whether two pointers, or a pointer and null, surely differ.
    fn are_apart(&self, left: &Word, right: &Word) -> bool {
        if self.are_in_different_objects(left, right) {
            return true;
        }
        let ours = |word: &Word| {
            let places = self.sets.places(&word.provenance);
            let is_ours = places.iter().all(|place| {
                matches!(self[place.object].region.space, Space::Data | Space::Frame)
                    && place.offsets.high - place.offsets.low < 1 << 32
            });
            (word.provenance.certainty == Certainty::Pointer && !word.is_public_pointer && is_ours).then_some(places)
        };
        match (ours(left), ours(right)) {
            (Some(one), Some(two)) => one.iter().all(|place| {
                let is_data = |object| object == ObjectId::DATA;
                two.iter().all(|other| match (is_data(place.object), is_data(other.object)) {
                    (true, true) => place.offsets.between(other.offsets.low, other.offsets.high).is_none(),
                    (first, second) => first != second,
                })
            }),
            (Some(_), None) => right.number.maybe == 0,
            (None, Some(_)) => left.number.maybe == 0,
            (None, None) => false,
        }
    }

    /// Whether they surely point into different objects.
    fn are_in_different_objects(&self, left: &Word, right: &Word) -> bool {
        let places = |word: &Word| {
            let is_sure =
                word.provenance.is_pointer() && !word.is_public_pointer && !self.sets[word.provenance.set].escaped;
            is_sure.then(|| self.sets.places(&word.provenance))
        };
        let is_inside = |place: &Place| {
            let bytes = self[place.object].extent().0;
            place.object != ObjectId::OUTSIDE && bytes.start <= place.offsets.low && place.offsets.high < bytes.end
        };
        let is_field = |place: &Place| {
            place
                .offsets
                .exact()
                .zip(self[place.object].region.size)
                .is_some_and(|(offset, size)| (1..size).contains(&offset))
        };
        let differ = |one: &Place, two: &Place| {
            let [first, second] = [one, two].map(|place| &self[place.object]);
            let are_drawn = first.drawn.is_some() && second.drawn.is_some();
            one.object != two.object
                && match (first.extent().1, second.extent().1) {
                    // One call of a function may have several anchors, and so several objects.
                    (Space::Frame, Space::Frame) => are_drawn || first.region.function != second.region.function,
                    (Space::Frame, _) | (_, Space::Frame) => true,
                    // `realloc` may give a new block the address of an old one.
                    (Space::Heap, Space::Heap) => are_drawn,
                    (Space::Heap, Space::Argument) | (Space::Argument, Space::Heap) => true,
                    // Code that asks whether it works in place compares the starts of two arguments. That path is kept.
                    (Space::Argument, Space::Argument) => {
                        !self.may_be_same(one.object, two.object) && (are_drawn || is_field(one) || is_field(two))
                    }
                    _ => false,
                }
        };
        let (Some(own), Some(others)) = (places(left), places(right)) else { return false };
        left.provenance.certainty.min(right.provenance.certainty) == Certainty::Pointer
            && own.iter().chain(&others).all(is_inside)
            && own.iter().all(|one| others.iter().all(|two| differ(one, two)))
    }

    fn difference(&mut self, test: &mut Test, [left, right]: [(Form, Number); 2], known: &Constraints) -> Option<Form> {
        let (bits, apart) = (test.bits, right.0.minus(&left.0).map(|apart| apart.modulo(test.bits)));
        let (signed, gap) = match test.relation {
            Relation::Equal => match apart.and_then(|apart| only_multiple(known.bounds(&self.symbols, &apart), bits)) {
                Some(Some(multiple)) => return apart.map(|apart| apart.shifted(-multiple)),
                Some(None) => return Some(Form::constant(1)),
                None if left.0.terms.is_empty() || right.0.terms.is_empty() => (false, 0),
                None => {
                    let (apart, any) = (apart?, Number::any(bits, false));
                    let wrapped = self.exact(&apart, &any, bits, false, known).0;
                    return Some(wrapped);
                }
            },
            Relation::Below { signed, gap } => (signed, gap as i128),
        };
        if bits == 64 && self.are_in_one_object(&left.0, &right.0, known) {
            return Some(apart?.shifted(-gap));
        }
        // Code that tests whether the room has wrapped around expects that it may.
        let may_wrap = |room: &Form, limit: &Form, strict| {
            limit.terms.is_empty() && limit.constant >= room.constant + strict && self.is_room(room)
        };
        if may_wrap(&left.0, &right.0, gap) || may_wrap(&right.0, &left.0, 1 - gap) {
            return None;
        }
        let [first, second] = [left, right].map(|(form, number)| {
            let exact = self.exact(&form, &number, bits, signed, known).0;
            test.wraps.extend(form.minus(&exact).filter(|wrap| !wrap.terms.is_empty()));
            exact
        });
        Some(second.minus(&first)?.shifted(-gap))
    }

    /// Addresses within an object do not wrap around.
    fn are_in_one_object(&self, left: &Form, right: &Form, known: &Constraints) -> bool {
        let Some([base]) = self.bases(left).and_then(|bases| <[_; 1]>::try_from(&bases[..]).ok()) else { return false };
        let is_offset = |form: &Form| {
            let range = form.minus(&Form::of(base)).map(|offset| known.bounds(&self.symbols, &offset));
            range.is_some_and(|(low, high)| low > -1 << 62 && high < 1 << 62)
        };
        self.is_real(&self.symbols[base].provenance) && is_offset(left) && is_offset(right)
    }

    /// Adds that the test came out as `outcome`. False if it cannot.
    #[must_use]
    pub fn assume(&self, test: &Test, outcome: bool, known: &mut Constraints) -> bool {
        if let Some(decided) = test.outcome {
            return decided == outcome;
        }
        let Some(difference) = &test.difference else { return true };
        let is_possible = match (test.relation, outcome) {
            (Relation::Equal, true) => known.assume(&self.symbols, difference, (0, 0)),
            (Relation::Equal, false) => known.assume_nonzero(&self.symbols, difference),
            (_, true) => known.assume(&self.symbols, difference, (0, FAR)),
            (_, false) => known.assume(&self.symbols, difference, (-FAR, -1)),
        };
        // An `int` that proves not to be negative is also its own unsigned value.
        for wrap in test.wraps.iter().filter(|_| is_possible) {
            if let Some(Some(multiple)) = only_multiple(known.bounds(&self.symbols, wrap), test.bits) {
                let _ = known.assume(&self.symbols, wrap, (multiple, multiple));
                known.keep_ranges(&self.symbols, wrap);
            }
        }
        is_possible
    }
}
