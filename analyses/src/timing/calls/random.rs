//! Generators of random bytes whose signature is not known: the application's callbacks, and those of other libraries.

use lifter::Address;
use lifter::graphs::postorder;
use lifter::ir::{Kind, OpId};
use lifter::x86::registers::{ARGUMENTS, RAX};

use super::Arguments;
use crate::assumptions::timing::RANDOM_CALLBACKS;
use crate::timing::domain::word::Word;
use crate::timing::facts::UNBOUNDED;
use crate::timing::interpreter::access::Length;
use crate::timing::interpreter::program::Demand;
use crate::timing::interpreter::{Interpreter, Site, State};

impl Interpreter<'_> {
    /// A `random` callback takes a buffer, a length and perhaps a state of its own, in some order. One that is given
    /// neither buffer nor length returns the bytes, and so does one whose result is computed with. Gives its result.
    pub(super) fn write_random(&mut self, site: Site, set: &[Word], state: &mut State) -> Word {
        let is_callback = |word: &&Word| {
            self.domain.sets.sole(&word.provenance).is_some_and(|place| self.callables.contains_key(&place.object))
        };
        let given: Vec<&Word> = set.iter().take(ARGUMENTS.len()).filter(|word| !is_callback(word)).collect();
        let words: Vec<Word> = given.into_iter().map(|word| self.domain.refined(word, &state.known)).collect();
        // The length follows the buffer, or both are among the first three.
        let last = words.iter().take(3).rposition(|word| self.domain.is_real(&word.provenance));
        let count = last.map_or(words.len(), |buffer| (buffer + 2).max(3));
        let (pointers, numbers): (Vec<&Word>, Vec<&Word>) =
            words.iter().take(count).partition(|word| !word.provenance.is_none());
        self.assume(RANDOM_CALLBACKS, site);
        // Two numbers may be a count and a size.
        let lengths = numbers.iter().map(|number| self.length(number, &state.known).most).filter(|&most| most > 0);
        let most = lengths.reduce(|one, other| one.saturating_mul(other).min(UNBOUNDED));
        let (secrecy, has_buffer) =
            (self.randomness(), pointers.iter().any(|word| self.domain.is_real(&word.provenance)));
        let (byte, fills) = (Word::any_or_secret(8, secrecy), has_buffer || (most.is_some() && !pointers.is_empty()));
        for pointer in pointers {
            // This does not show that it is a pointer: it may be a length that the application supplied.
            let doubtful =
                self.domain.sets.sole(&pointer.provenance).filter(|place| !self.domain[place.object].is_real);
            self.fill(Some(site), pointer, &Length { most: most.unwrap_or(UNBOUNDED), ..Length::UNKNOWN }, byte, state);
            doubtful.inspect(|place| self.domain[place.object].is_real = false);
        }
        Word::any_or_secret(64, secrecy.filter(|_| !fills || self.computes_with_result(site)))
    }

    /// Whether the result of another library's generator only says if it has filled a buffer.
    pub(super) fn gives_status(&mut self, site: Site, arguments: &Arguments, state: &State) -> bool {
        let may_be_buffer = |word: &Word| !self.domain.refined(word, &state.known).provenance.is_none();
        arguments.set.iter().take(2).any(may_be_buffer) && !self.computes_with_result(site)
    }

    /// A status is compared, stored or returned. A random number is masked, mixed or used as an index.
    fn computes_with_result(&self, site: Site) -> bool {
        let program = self.subject.program(self.function_at(site));
        let body = &*program.body;
        let is_result = |op: &OpId| body[*op].kind == Kind::Result(RAX) && body[*op].address == site.instruction;
        let is_copy = |user: &OpId| {
            matches!(body[*user].kind, Kind::Low | Kind::Extend { .. } | Kind::Phi(_) | Kind::Restored(_))
                || body[*user].reloaded().is_some()
        };
        let copies = postorder(body.ops().filter(is_result), |value| body.users(value).iter().copied().filter(is_copy));
        let is_live = |op: OpId| program.demand(op) > Demand::Dead;
        let computes = |&user: &OpId| match body[user].kind {
            Kind::And | Kind::Xor | Kind::Mul | Kind::Rol | Kind::Shl | Kind::Opaque(_) => {
                is_live(user) && body[user].args.windows(2).all(|pair| pair[0] != pair[1])
            }
            Kind::Shr | Kind::Sar => !matches!(body[body.arg(user, 1)].constant(), Some(31 | 63)), // those test the sign
            Kind::Add => body[user].args.iter().all(|&arg| body[arg].constant().is_none()),
            _ => false,
        };
        copies.iter().any(|&value| body.users(value).iter().any(computes))
    }

    /// Whether one of them is worth running for the random bytes that it may draw.
    pub(super) fn draws_random(&self, functions: &[Address]) -> bool {
        functions
            .iter()
            .map(|&function| self.subject.traits(function))
            .any(|traits| traits.draws_random && traits.is_small)
    }
}
