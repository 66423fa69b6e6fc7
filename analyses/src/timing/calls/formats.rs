//! Functions of the C library that turn values into text or back, or otherwise branch on what they are given.

use lifter::ir::OpId;
use lifter::x86::registers::{ARGUMENTS, Location, ZMM0};

use super::Arguments;
use crate::findings::LeakKind;
use crate::libc::{self, Inspected};
use crate::timing::domain::word::Word;
use crate::timing::explanations::trails::Trail;
use crate::timing::interpreter::access::Length;
use crate::timing::interpreter::{Activation, Interpreter, Site, State};

/// What a `printf` format does with one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Conversion {
    Integer { bits: u32 },
    String,
    Real,
}

/// None for a format that numbers its arguments, stores through one, or has a letter of its own.
fn conversions(format: &[u8]) -> Option<Vec<Conversion>> {
    let (mut found, mut letters) = (vec![], format.iter());
    while letters.any(|&letter| letter == b'%') {
        let mut bits = 32;
        let conversion = loop {
            match letters.next()? {
                b'$' | b'n' => return None,
                b'*' => found.push(Conversion::Integer { bits: 32 }),
                b'l' | b'z' | b'j' | b't' | b'q' => bits = 64,
                b'%' | b'm' => break None,
                b's' | b'S' => break Some(Conversion::String),
                b'p' => break Some(Conversion::Integer { bits: 64 }),
                letter if b"aAeEfFgG".contains(letter) => break Some(Conversion::Real),
                letter if b"cCdiouxX".contains(letter) => break Some(Conversion::Integer { bits }),
                letter if letter.is_ascii_digit() || b"#-+ '.hL".contains(letter) => {}
                _ => return None,
            }
        };
        found.extend(conversion);
    }
    Some(found)
}

impl Interpreter<'_> {
    /// The trail of a secret among the values that follow the format at `position`. A known format shows it.
    pub(super) fn format_values(
        &mut self,
        site: Site,
        position: usize,
        arguments: &Arguments,
        state: &mut State,
    ) -> Option<Trail> {
        let Some(conversions) = self.known_string(&arguments.at(position), state).and_then(|text| conversions(&text))
        else {
            return self.secrecy_in_reach(arguments.set.get(position + 1..)?, state);
        };
        let (mut next, mut reals, mut secrecy) = (position + 1.., ZMM0..ZMM0 + 8, None);
        for conversion in conversions {
            let word = match conversion {
                Conversion::Real => reals.next().map_or(Word::any(64), |register| arguments.register(register)),
                _ => self.argument(arguments, next.next()?, state),
            };
            secrecy = secrecy.or(match conversion {
                Conversion::Integer { bits } => word.low(bits).secrecy(),
                Conversion::Real => word.secrecy(),
                Conversion::String => self.string_secrecy(&word, state),
            });
        }
        self.leak(site, LeakKind::SecretBranch, secrecy?);
        secrecy
    }

    /// The argument registers that a call of the library's own `printf`-like function has no use for. It saves them all,
    /// and would hand whatever was left in them to a log handler.
    pub(super) fn beyond_format(
        &mut self,
        activation: &Activation,
        call: OpId,
        state: &mut State,
    ) -> &'static [Location] {
        let program = &activation.program;
        let mut used = || {
            let named = self.subject.program(program.calls[&call].only_function()?).named_arguments?;
            let format = program.body.passed_in(call, ARGUMENTS[named.checked_sub(1)?])?;
            let all =
                conversions(&self.known_string(activation.value(format), state)?).filter(|all| !all.is_empty())?;
            Some(named + all.iter().filter(|&&conversion| conversion != Conversion::Real).count())
        };
        used().and_then(|used| ARGUMENTS.get(used..)).unwrap_or_default()
    }

    fn string_secrecy(&mut self, string: &Word, state: &mut State) -> Option<Trail> {
        match self.known_string(string, state) {
            Some(_) => None,
            None => self.secrecy_at(None, string, &Length::UNKNOWN, state),
        }
    }

    /// For an import with no model: a finding if it is known to branch on a secret that it is given.
    pub(super) fn inspect_arguments(&mut self, site: Site, name: &str, arguments: &Arguments, state: &mut State) {
        let secrecy = match libc::inspected_by(name) {
            Some(Inspected::String) => self.string_secrecy(&arguments.at(0), state),
            Some(Inspected::Integer) => arguments.at(0).low(32).secrecy(),
            Some(Inspected::Reals(count)) => {
                (ZMM0..ZMM0 + count).find_map(|register| arguments.register(register).secrecy())
            }
            None => None,
        };
        if let Some(trail) = secrecy {
            self.leak(site, LeakKind::SecretBranch, trail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Conversion::*;
    use super::*;

    #[test]
    fn a_format_says_what_its_arguments_are() {
        let (int, long) = (Integer { bits: 32 }, Integer { bits: 64 });
        assert_eq!(conversions(b"100%% of %-*s: %02hhx, %zu, %.3f"), Some(vec![int, String, int, long, Real]));
        assert_eq!([conversions(b"%2$d"), conversions(b"%n"), conversions(b"%")], [None, None, None]);
    }
}
