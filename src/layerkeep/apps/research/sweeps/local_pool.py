"""Jobs on processes of this machine.

The standard library's executor gives up all its jobs when one process dies, as for lack of memory.
"""

import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from layerkeep.apps.research.sweeps.jobs import Conditions, Job, Outcome, Record, work
from layerkeep.system.devices import choose_device

_ATTEMPTS = 2


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Connection
    job: Job | None = None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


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
        self._slots = [replace(conditions, device=devices[slot % len(devices)]) for slot in range(size)]
        self._first_task = first_task
        self._workers: dict[int, _Worker] = {}
        self._waiting: deque[Job] = deque()
        self._deaths: Counter[tuple[str, bool]] = Counter()

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def next_ended(self) -> tuple[Job, Outcome]:
        while True:
            self._hand_out()
            busy = {worker.pipe: slot for slot, worker in self._workers.items() if worker.job}
            ready = wait(list(busy))
            slot = next(slot for pipe, slot in busy.items() if pipe in ready)
            worker = self._workers[slot]
            job, worker.job = worker.job, None
            assert job is not None
            try:
                outcome: Outcome | None = worker.pipe.recv()
            except (EOFError, OSError):
                outcome = None
            # After some errors, such as CUDA's, a process would fail every later job too.
            if outcome is None or outcome.record.status == "failed":
                self._workers.pop(slot).stop()
            if outcome is not None:
                return job, outcome
            self._deaths[job.name, job.only_first] += 1
            if self._deaths[job.name, job.only_first] == _ATTEMPTS:
                message = f"Its process died {_ATTEMPTS} times. If memory ran out, lower --jobs."
                return job, Outcome(Record(status="failed", message=message))
            self._waiting.appendleft(job)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def _hand_out(self) -> None:
        idle = [slot for slot in range(len(self._slots)) if not getattr(self._workers.get(slot), "job", None)]
        chosen = idle[: len(self._waiting)]
        # Sending waits for a process to be ready, so all start first.
        self._workers |= {slot: _started() for slot in chosen if slot not in self._workers}
        for slot in chosen:
            worker = self._workers[slot]
            job = worker.job = self._waiting.popleft()
            start = self._first_task(job.start) if job.start else None
            try:
                worker.pipe.send((job, self._slots[slot], start))
            except OSError:
                continue  # it has died, which reading from it will show


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _started() -> _Worker:
    # A fork would inherit torch's thread pools and CUDA state.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return _Worker(process, ours)


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    os.dup2(2, 1)  # standard output belongs to the parent's results
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        while True:
            pipe.send(work(*pipe.recv()))
    except (EOFError, OSError):
        return


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
