"""Jobs on a Dask cluster. First tasks and results travel through Dask, so no disk is shared."""

import concurrent.futures
import logging
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from layerkeep.apps.research.sweeps.jobs import Conditions, Job, Outcome, Record, work
from layerkeep.system.errors import LayerkeepError, warn
from layerkeep.system.extras import library

_log = logging.getLogger(__name__)


class DaskPool:
    """Dask itself hands the job of a dead worker to another."""

    def __init__(
        self, conditions: Conditions, first_task: Callable[[str], Outcome | None], address: str
    ) -> None:
        self._dask = library("distributed", "cluster")
        try:
            self._client = self._dask.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise LayerkeepError(
                f"Cannot reach a Dask scheduler at {address} ({error}). Start one with `dask scheduler` and "
                "give its address, or leave out --scheduler to use local processes."
            ) from error
        self._address, self._first_task = address, first_task
        # Dask's workers are daemons, which cannot start loader processes.
        self._conditions = replace(conditions, loaders=0)
        self._jobs: dict[Any, Job] = {}
        self._ended = self._dask.as_completed(loop=self._client.loop)
        self._suspects: list[Job] = []
        self._starts: dict[str, Any] = {}
        _say_what_would_slow_it(self._client.nthreads())

    def submit(self, job: Job) -> None:
        start = self._start(job.start) if job.start else None
        future = self._client.submit(work, job, self._conditions, start, pure=False)
        self._jobs[future] = job
        self._ended.add(future)

    def next_ended(self) -> tuple[Job, Outcome]:
        """Dask blames a death on all jobs that a worker held, so each suspect gets a last try alone."""
        while True:
            is_alone = not self._jobs
            if is_alone:
                self.submit(self._suspects.pop())
            job, outcome = self._next()
            if outcome is not None:
                return job, outcome
            if is_alone:
                message = "Its workers died again and again. If memory ran out, give each one more."
                return job, Outcome(Record(status="failed", message=message))
            self._suspects.append(job)

    def _next(self) -> tuple[Job, Outcome | None]:
        try:
            future = next(self._ended)
            outcome = self._outcome(future)
        except (concurrent.futures.CancelledError, OSError) as error:
            raise LayerkeepError(
                f"Lost the Dask scheduler at {self._address}. The finished runs are saved: repeat the "
                "command once it is back."
            ) from error
        job = self._jobs.pop(future)
        # Dask may have given up on the first task too, and then the suspects need it sent anew.
        if job.start and (outcome is None or all(other.start != job.start for other in self._jobs.values())):
            self._starts.pop(job.start, None)
        return job, outcome

    def close(self) -> None:
        self._client.close()

    def _start(self, name: str) -> Any:
        """A task, as data that is scattered would be lost for good with the worker that holds it."""
        if name not in self._starts:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="Sending large graph")
                self._starts[name] = self._client.submit(_same, self._first_task(name), pure=False)
        return self._starts[name]

    def _outcome(self, future: Any) -> Outcome | None:
        """None if Dask gave up on it for the deaths of workers."""
        if future.status != "error":
            outcome: Outcome = future.result()
            return outcome
        error = future.exception()
        if isinstance(error, self._dask.KilledWorker):
            return None
        message = f"{type(error).__name__} on the cluster, whose workers need this layerkeep: {error}"
        return Outcome(Record(status="failed", message=message))


def _same(start: Outcome | None) -> Outcome | None:
    return start


def _say_what_would_slow_it(threads_by_worker: dict[str, int]) -> None:
    if not threads_by_worker:
        _log.info("The cluster has no workers yet. Waiting for them.")
    elif max(threads_by_worker.values()) > 1:
        warn(
            "A worker process trains one run at a time, whatever its threads. Start more workers, "
            "each with --nthreads 1."
        )
