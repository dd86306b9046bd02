"""Jobs on processes of this machine.

Each process has an executor of its own, since an executor gives up all its jobs when one process dies.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from layerkeep.apps.research.sweeps.jobs import Conditions, Job, Outcome, Record, work
from layerkeep.system.devices import choose_device

_SPAWN = multiprocessing.get_context("spawn")  # a fork would inherit torch's thread pools and CUDA state


class LocalPool:
    """By default, a process for each GPU, or as many as the cores have room for."""

    def __init__(
        self, conditions: Conditions, first_task: Callable[[str], Outcome | None], size: int | None = None
    ) -> None:
        device = choose_device(conditions.device)
        spreads = device.type == "cuda" and conditions.device in ("auto", "cuda")
        devices = (
            [f"cuda:{index}" for index in range(torch.cuda.device_count())] if spreads else [str(device)]
        )
        size = size or (max(1, _cores() // conditions.threads) if device.type == "cpu" else len(devices))
        self._first_task = first_task
        self._theirs, self._lifeline = _SPAWN.Pipe(duplex=False)
        self._idle = [
            (self._executor(), replace(conditions, device=devices[at % len(devices)])) for at in range(size)
        ]
        self._busy: dict[Future[Outcome], tuple[ProcessPoolExecutor, Conditions, Job]] = {}
        self._waiting: deque[Job] = deque()
        self._retried: list[Job] = []

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def next_ended(self) -> tuple[Job, Outcome]:
        while True:
            while self._idle and self._waiting:
                self._start(*self._idle.pop(), self._waiting.popleft())
            future = wait(self._busy, return_when=FIRST_COMPLETED).done.pop()
            executor, conditions, job = self._busy.pop(future)
            has_died = isinstance(future.exception(), BrokenExecutor)
            died = Record(status="failed", message="Its process died twice. If memory ran out, lower --jobs.")
            outcome = Outcome(died) if has_died else future.result()
            # After some errors, such as CUDA's, a process would fail every later job too.
            if outcome.record.status == "failed":
                executor.shutdown()
                executor = self._executor()
            self._idle.append((executor, conditions))
            if not has_died or job in self._retried:
                return job, outcome
            self._retried.append(job)
            self._waiting.appendleft(job)

    def close(self) -> None:
        self._lifeline.close()
        for executor in [slot[0] for slot in self._idle] + [slot[0] for slot in self._busy.values()]:
            executor.shutdown()

    def _executor(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, _SPAWN, _prepare_worker, (self._theirs,))

    def _start(self, executor: ProcessPoolExecutor, conditions: Conditions, job: Job) -> None:
        try:
            future = executor.submit(
                work, job, conditions, self._first_task(job.start) if job.start else None
            )
        except BrokenExecutor:  # its process died while it had no job
            return self._start(self._executor(), conditions, job)
        self._busy[future] = executor, conditions, job


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _prepare_worker(lifeline: Connection) -> None:
    """It ends, even amid a job, once the parent closes its end of `lifeline` or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    os.dup2(2, 1)  # standard output belongs to the parent's results

    def end_with_parent() -> None:
        try:
            lifeline.poll(None)
        finally:
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
