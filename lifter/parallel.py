"""Runs one piece of work over many items in forked workers."""

import gc
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_CHUNKS_PER_WORKER = 16
_work: Any = None


def parallel_map[T, R](work: Callable[[T], R], items: Sequence[T], jobs: int) -> list[R]:
    """The results in order. Workers inherit `work` and `items`, so only results need to be picklable."""
    if jobs <= 1 or len(items) <= 1 or multiprocessing.current_process().daemon:
        return [work(item) for item in items]
    context = multiprocessing.get_context("fork")
    workers = min(jobs, len(items))
    pool = ProcessPoolExecutor(workers, context, initializer=_start, initargs=(lambda index: work(items[index]),))
    try:
        return list(pool.map(_run, range(len(items)), chunksize=len(items) // (workers * _CHUNKS_PER_WORKER) + 1))
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C the parent speaks for all
    gc.freeze()  # collecting would touch, and so copy, every page shared with the parent


def _run(index: int) -> Any:
    return _work(index)
