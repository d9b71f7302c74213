"""Sharing work among threads, in compiled code. All addresses are integers.

A job is a few phases, each a list of equal items. Every thread starts on its own run of items, which keeps
its reads sequential, and then helps with the others' runs.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from mixedq.backends.cpu.layout import LINE
from mixedq.backends.cpu.native import call_c, free, malloc, take_ticket, view_as

_WORTH_THREADS = 2**17  # bytes of work; waking the threads costs about as much
_MOST_ARGUMENTS = 12


def record(*fields: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in fields])


POOL = record("parallel", "worker")
_JOB = record("joined", "pool", "threads", "running", "counters", "work", "work_bytes", "function", "items")
_JOB_BYTES = _JOB.itemsize
_job, _pool, integers = map(view_as, (_JOB, POOL, np.dtype(np.int64)))
jitable = register_jitable(_nrt=False, error_model="numpy")


def worker(memory: int) -> int:
    """Call the job's function on items, with the item, this thread's own memory and the phase's arguments."""
    job, thread = _job(memory), take_ticket(memory)
    frame = job.work + thread * job.work_bytes
    block = integers(frame)
    block[1] = frame + 2 * LINE
    for index in range(_MOST_ARGUMENTS):
        block[2 + index] = integers(memory + _JOB_BYTES)[index]
    for turn in range(job.running):
        run = (thread + turn) % job.running
        start, stop = run * job.items // job.running, (run + 1) * job.items // job.running
        for _ in range(start, stop):
            block[0] = start + take_ticket(job.counters + run * LINE)
            if block[0] >= stop:
                break
            call_c(job.function, (frame,))
    return 1


def once(pool: int, threads: int, function: int, items: int, cost: int, work_bytes: int, arguments: int) -> int:
    """A job of one phase, with up to five arguments at an address."""
    (job, _), given = start(pool, threads, work_bytes, 0), integers(arguments)
    if job:
        each(job, function, items, cost, (given[0], given[1], given[2], given[3], given[4]))
        free(job)
    return 1 if job else 0


@jitable
def start(pool: int, threads: int, work_bytes: int, more: int) -> tuple[int, int]:
    """Allocate a job, its threads' memory and `more` bytes. Return the job to free, or 0, and those bytes."""
    head, work_bytes = _JOB_BYTES + 8 * _MOST_ARGUMENTS + LINE, (work_bytes // LINE + 3) * LINE
    memory = malloc(head + threads * (LINE + work_bytes) + more)
    if not memory:
        return 0, 0
    job = _job(memory)
    job.pool, job.threads, job.work_bytes = pool, threads, work_bytes
    job.counters = (memory + head) // LINE * LINE
    job.work = job.counters + threads * LINE
    return memory, job.work + threads * work_bytes


@jitable
def each(memory: int, function: int, items: int, cost: int, arguments: Any) -> None:
    """One phase. `cost` is about the bytes that it reads."""
    job = _job(memory)
    pool = _pool(job.pool)
    job.function, job.items, job.joined = function, items, 0
    job.running = job.threads if pool.parallel and items > 1 and cost >= _WORTH_THREADS else 1
    for index in range(len(arguments)):
        integers(memory + _JOB_BYTES)[index] = arguments[index]
    for run in range(job.running):
        integers(job.counters + run * LINE)[0] = 0
    if job.running > 1:
        call_c(pool.parallel, (pool.worker, memory, job.running, 0))
    else:
        call_c(pool.worker, (memory,))
