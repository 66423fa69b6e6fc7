"""Runs one piece of work over many items in forked workers."""

import ctypes
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

_CHUNKS_PER_WORKER = 8
_PR_SET_PDEATHSIG = 1
_work: Any = None


class SharedCache[K, V](dict[K, V]):
    """Fills itself on demand, and keeps what workers add to their copies, so that later workers inherit it."""

    def __init__(self, compute: Callable[[K], V]) -> None:
        self._compute = compute
        self.added: dict[K, V] = {}
        _caches.append(self)

    def __missing__(self, key: K) -> V:
        self[key] = value = self._compute(key)
        if _work is not None:
            self.added[key] = value
        return value


_caches: list[SharedCache[Any, Any]] = []


def parallel_map[T, R](work: Callable[[T], R], items: Sequence[T], jobs: int) -> list[R]:
    """The results in order. Workers inherit `work` and `items`, so only results need to be picklable."""

    def by_index(index: int) -> R:
        return work(items[index])

    with workers(by_index, min(jobs, len(items))) as run:
        return run(range(len(items)))


@contextmanager
def workers[T, R](work: Callable[[T], R], jobs: int) -> Iterator[Callable[[Sequence[T]], list[R]]]:
    """Gives a `map` that can be used again and again for the price of one fork. Items are pickled too."""
    if jobs <= 1 or multiprocessing.current_process().daemon:
        yield lambda items: [work(item) for item in items]
        return

    def run(items: Sequence[T]) -> list[R]:
        if len(items) == 1:
            return [work(items[0])]
        count = min(len(items), jobs * _CHUNKS_PER_WORKER)
        results: list[Any] = [None] * len(items)
        for first, (chunk, additions) in enumerate(pool.map(_run, (items[at::count] for at in range(count)))):
            results[first::count] = chunk
            for cache, added in zip(_caches, additions, strict=False):
                cache.update(added)
        return results

    with worker_pool(jobs, work) as pool:
        yield run


@contextmanager
def worker_pool(size: int, work: Callable[[Any], Any] | None = None) -> Iterator[ProcessPoolExecutor]:
    """Workers that end at once when the parent is interrupted, fails or is killed."""
    context = multiprocessing.get_context("fork")
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(size, context, initializer=_start, initargs=(work, os.getpid())) as pool:
        try:
            with _ctrl_c_deferred():
                pool.submit(int).result()  # the first task forks them all
            yield pool
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Python discards a KeyboardInterrupt that lands in one of its fork hooks."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = []
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if pressed:
            signal.raise_signal(signal.SIGINT)


def _start(work: Callable[[Any], Any] | None, parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent speaks for all
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    gc.freeze()  # collecting would touch, and so copy, every page shared with the parent


def _run(items: Sequence[Any]) -> tuple[list[Any], list[dict[Any, Any]]]:
    results, additions = [_work(item) for item in items], [cache.added for cache in _caches]
    for cache in _caches:
        cache.added = {}
    return results, additions
