"""The folder that holds a sweep. Only the process that started the sweep touches it."""

import hashlib

from layerkeep.apps.research.sweeps.jobs import Job, Outcome, Record
from layerkeep.apps.research.sweeps.plan import FORMAT_VERSION, Plan
from layerkeep.system.documents import DocumentFolder
from layerkeep.system.errors import LayerkeepError

_PLAN = "sweep.json"


class _FirstTask(Record, frozen=True):
    sha256: str | None = None


class SweepFolder(DocumentFolder):
    KIND = "sweep"
    FORMAT_VERSION = FORMAT_VERSION
    MARKS = (_PLAN, f"runs/{'[0-9a-f]' * 16}.json")
    ON_REPEAT = "it skips the finished runs"

    def plan(self) -> Plan:
        if not self.exists:
            raise LayerkeepError(f"{self.path} holds no sweep. Give a folder that `layerkeep sweep` made.")
        remedy = "Delete that file and repeat the sweep, which keeps its finished runs."
        return self._read(_PLAN, Plan, remedy)

    def save_plan(self, plan: Plan) -> None:
        self._write(_PLAN, plan.model_dump(mode="json", exclude_none=True))

    def records(self, plan: Plan) -> dict[str, Record]:
        """Of those among the plan's runs that have ended, and were not dropped."""
        dropped = plan.dropped_runs
        return {name: found for name in plan.recipes if name not in dropped and (found := self.record(name))}

    def record(self, name: str) -> Record | None:
        file = f"runs/{name}.json"
        remedy = "Delete that file and repeat the sweep, which trains that run again."
        return self._read(file, Record, remedy) if (self.path / file).is_file() else None

    def save(self, job: Job, outcome: Outcome) -> None:
        stem = f"{'first-tasks' if job.only_first else 'runs'}/{job.name}"
        document = {"format_version": FORMAT_VERSION, "recipe": job.recipe.model_dump(exclude_none=True)}
        if outcome.tensors is not None:
            with self._writing(f"{stem}.safetensors") as temporary:
                temporary.write_bytes(outcome.tensors)
            document["sha256"] = hashlib.sha256(outcome.tensors).hexdigest()
        self._write(f"{stem}.json", document | outcome.record.model_dump(mode="json"))

    def first_task(self, name: str) -> Outcome | None:
        """None if it is missing or damaged: it only saves time, and can be trained again."""
        try:
            stored = self._read(f"first-tasks/{name}.json", _FirstTask, "")
            tensors = (self.path / f"first-tasks/{name}.safetensors").read_bytes()
        except (LayerkeepError, OSError):
            return None
        record = Record(**{key: getattr(stored, key) for key in Record.model_fields})
        return Outcome(record, tensors) if hashlib.sha256(tensors).hexdigest() == stored.sha256 else None
