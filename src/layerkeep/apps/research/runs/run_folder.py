"""The folder that holds a run and lets it resume. docs/reference/folder-formats.md describes it.

The files of a task are written under new names, and replacing progress.json commits them. A kill at
any moment therefore leaves the last finished task whole.
"""

import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors.torch import load_file, load_model, save_file, save_model

import layerkeep as lk
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.apps.research.runs.recipe_file import differences, parse_recipe
from layerkeep.apps.research.runs.results import History
from layerkeep.system.documents import DocumentFolder
from layerkeep.system.errors import LayerkeepError, warn
from layerkeep.system.files import sha256_of

_FILES = ("run.json", "progress.json", "results.json", "*.safetensors")
_START_OVER = "Choose another folder with --out, or delete this one to start over."


class _Manifest(BaseModel):
    """run.json"""

    format_version: int
    recipe: dict[str, Any]
    data_checksum: str
    backbone_checksum: str | None = None
    environment: dict[str, str | int]


class _Checkpoint(BaseModel):
    """progress.json"""

    history: History
    sha256: dict[str, str]


class RunFolder(DocumentFolder):
    KIND = "run"
    FORMAT_VERSION = 1
    MARKS = ("run.json",)
    ON_REPEAT = "it resumes at the last saved task"

    def stored(self) -> tuple[Recipe, History]:
        """The recipe, and the history as far as it has come."""
        recipe = parse_recipe(
            self._read("run.json", _Manifest, _START_OVER).recipe, f"The recipe in {self.path}"
        )
        if not (self.path / "progress.json").exists():
            raise LayerkeepError(f"The run in {self.path} has not finished a task yet. Wait, or resume it.")
        return recipe, self._read("progress.json", _Checkpoint, _START_OVER).history

    def start_or_resume(self, experiment: Experiment) -> None:
        """Record a new run, or bring `experiment` to the last finished task of the one that is here."""
        recipe = experiment.recipe.model_dump()
        manifest = _Manifest(format_version=self.FORMAT_VERSION, recipe=recipe, **provenance(experiment))
        stored = self._read("run.json", _Manifest, _START_OVER) if self.exists else None
        # A run that failed in its first task has nothing to lose, so the mended recipe may take its place.
        if stored is None or not self._holds_work():
            self._write("run.json", manifest.model_dump())
            return
        self._refuse_other_run(stored, manifest)
        self.restore(experiment)
        if not experiment.finished:
            _warn_of_other_environment(stored, manifest)

    def restore(self, experiment: Experiment) -> None:
        """Bring `experiment` to the last finished task. It only reads, so every rank may call it."""
        checkpoint = self._read("progress.json", _Checkpoint, _START_OVER)
        model_file, keeper_file, method_file = self._task_files(checkpoint.history.learned)
        needed = [model_file] + [keeper_file] * (experiment.keeper is not None)
        for path in needed + [method_file] * (method_file.name in checkpoint.sha256):
            if not path.is_file() or sha256_of(path) != checkpoint.sha256.get(path.name):
                raise LayerkeepError(f"{path} is missing or damaged, so the run cannot resume. {_START_OVER}")
        try:
            load_model(experiment.model, model_file)
        except RuntimeError as error:
            raise LayerkeepError(
                f"{model_file} does not fit the model as it is built now. Install the library versions that "
                f"run.json lists. Otherwise: {_START_OVER}"
            ) from error
        if experiment.keeper is not None:
            experiment.keeper.close()
            experiment.keeper = lk.Keeper.load(keeper_file, experiment.model)
        if method_file.name in checkpoint.sha256:
            experiment.method.load_state_dict(load_file(method_file))
        experiment.history = checkpoint.history

    def save_task(self, experiment: Experiment) -> None:
        model_file, keeper_file, method_file = self._task_files(experiment.history.learned)
        files = [model_file]
        with self._writing(model_file.name) as temporary:
            save_model(experiment.model, str(temporary))
        if experiment.keeper is not None:
            with self._reporting_failure():
                experiment.keeper.save(keeper_file)
            files.append(keeper_file)
        if state := experiment.method.state_dict():
            with self._writing(method_file.name) as temporary:
                save_file(state, temporary)
            files.append(method_file)
        checkpoint = _Checkpoint(history=experiment.history, sha256={f.name: sha256_of(f) for f in files})
        self._write("progress.json", checkpoint.model_dump())
        self._remove_leftovers(experiment.history.learned)

    def save_results(self, experiment: Experiment) -> None:
        self._write("results.json", experiment.results().document())
        self._remove_leftovers(experiment.history.learned)

    def _holds_work(self) -> bool:
        return any((self.path / name).exists() for name in ("progress.json", "results.json"))

    def _task_files(self, learned: int) -> list[Path]:
        return [self.path / f"{part}-{learned}.safetensors" for part in ("model", "keeper", "method")]

    def _remove_leftovers(self, learned: int) -> None:
        superseded = [path for earlier in range(learned) for path in self._task_files(earlier)]
        unfinished = [path for name in _FILES for path in self.path.glob(f".{name}.*.tmp")]
        with self._reporting_failure():
            for path in (*superseded, *unfinished):
                path.unlink(missing_ok=True)

    def _refuse_other_run(self, stored: _Manifest, wanted: _Manifest) -> None:
        source = f"The recipe in {self.path / 'run.json'}"
        # Parsing fills in the keys that were added since the folder was written.
        changed = differences(parse_recipe(stored.recipe, source), parse_recipe(wanted.recipe))
        if changed:
            listed = "; ".join(
                f"{key} is {old!r} there and {new!r} here" for key, (old, new) in changed.items()
            )
            raise LayerkeepError(f"{self.path} holds the run of another recipe: {listed}. {_START_OVER}")
        if stored.data_checksum != wanted.data_checksum:
            raise LayerkeepError(
                f"{self.path} holds a run on another copy of the data, whose samples or their order differ. "
                f"Give that copy with --data-dir. Otherwise: {_START_OVER}"
            )
        if stored.backbone_checksum != wanted.backbone_checksum:
            raise LayerkeepError(
                f"{self.path} holds a run from other pretrained weights than the recipe's model has now. "
                f"Put those back. Otherwise: {_START_OVER}"
            )


def provenance(experiment: Experiment) -> dict[str, Any]:
    """What, beside the recipe, decides a run's numbers."""
    extras = ("torchvision", "timm", "transformers") if experiment.recipe.encodes_inputs else ()
    packages = ("layerkeep", "torch", "numpy", *filter(sys.modules.__contains__, extras))
    environment = {
        **{package: metadata.version(package) for package in packages},
        "python": platform.python_version(),
        "device": str(experiment.device),
        "processes": experiment.engine.ranks.size,
        "threads": torch.get_num_threads(),
    }
    data, backbone = experiment.dataset.checksum(), experiment.backbone_checksum
    return {"data_checksum": data, "backbone_checksum": backbone, "environment": environment}


def _warn_of_other_environment(stored: _Manifest, current: _Manifest) -> None:
    changed = [
        f"{name} {value} (now {current.environment[name]})"
        for name, value in stored.environment.items()
        if current.environment.get(name, value) != value
    ]
    if changed:
        warn(f"This run began with {', '.join(changed)}. Its numbers may differ from an unbroken run's.")
