//! The threads that the library starts. Each runs wherever it may see something new.

use super::{Arguments, Callee};
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::word::Word;
use crate::timing::facts::UNBOUNDED;
use crate::timing::interpreter::program::Demand;
use crate::timing::interpreter::{BudgetSpent, Interpreter, Site, State};

/// How the names of those start that may wait for another thread, or wake one.
pub const SYNCHRONISING: [&str; 15] = [
    "pthread_",
    "sem_",
    "thrd_",
    "cnd_",
    "mtx_",
    "sched_",
    "read",
    "write",
    "eventfd_",
    "poll",
    "syscall",
    "sleep",
    "usleep",
    "_ZNSt6thread",
    "nanosleep",
];
/// In the table of the state that a `std::thread` is given, where `_M_run` follows the two destructors.
const RUN_METHOD: i64 = 16;

impl Interpreter<'_> {
    /// One entry stands for all the threads that run the same function.
    pub(super) fn add_thread(&mut self, start: Word, argument: Word) {
        let (start, argument) = (start.without_form(), argument.without_form());
        match self.threads.iter_mut().find(|thread| thread.0 == start) {
            Some(thread) => thread.1 = self.domain.join(&thread.1, &argument),
            None => self.threads.push((start, argument)),
        }
        self.has_joined_threads = false;
    }

    /// `std::thread`'s constructor hands over a `unique_ptr` to its function and arguments. None if that is lost.
    pub(super) fn start_standard_thread(&mut self, arguments: &Arguments, state: &mut State) -> Option<Word> {
        let own = self.load_quietly(&arguments.at(1), 8, Demand::Kept, state).without_form();
        let table = self.load_quietly(&own, 8, Demand::Kept, state);
        let entry = self.offset(&table, RUN_METHOD);
        let run = self.load_quietly(&entry, 8, Demand::Kept, state).without_form();
        (!self.functions_in(&run).is_empty()).then_some(())?;
        self.add_thread(run, own);
        self.store_quietly(&arguments.at(0), Word::any(64), state);
        self.store_quietly(&arguments.at(1), Word::constant(0), state);
        Some(Word::any(64))
    }

    /// It clears the id, which the destructor tests.
    pub(super) fn join_standard_thread(&mut self, thread: &Word, state: &mut State) -> Word {
        self.has_joined_threads = true;
        self.store_quietly(thread, Word::constant(0), state);
        Word::any(64)
    }

    pub(super) fn join_thread(&mut self, result: &Word, state: &mut State) -> Word {
        self.has_joined_threads = true;
        let secrecy = state.memory.get(&self.domain, ObjectId::OUTSIDE).secrecy(-UNBOUNDED, UNBOUNDED);
        let returned = Word { provenance: self.domain.outside(), ..Word::any_or_secret(64, secrecy) };
        let old = self.load_quietly(result, 8, Demand::Kept, state).without_form();
        let either = self.domain.join(&old, &returned);
        self.store_quietly(result, either, state);
        Word::any(32)
    }

    /// A thread that polls a flag sees what a call of the application's has left.
    pub fn run_threads_after(
        &mut self,
        context: usize,
        given: &Arguments,
        state: &mut State,
    ) -> Result<(), BudgetSpent> {
        self.stack.push(context);
        self.started.push(self.steps);
        self.run_threads(Site { context, instruction: self.contexts[context].function }, given, state)?;
        self.started.pop();
        self.stack.pop();
        Ok(())
    }

    /// A thread may see whatever was written before any later point at which it is waited for or woken.
    pub(super) fn run_threads(
        &mut self,
        site: Site,
        arguments: &Arguments,
        state: &mut State,
    ) -> Result<(), BudgetSpent> {
        let threads = std::mem::take(&mut self.threads);
        for (start, argument) in &threads {
            let callees: Vec<Callee> = self.functions_in(start).into_iter().map(Callee::Function).collect();
            self.call_back(site, &callees, &[*argument], arguments, state)?;
        }
        self.threads = threads;
        Ok(())
    }
}
