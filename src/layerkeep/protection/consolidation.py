"""From a finished task to the memory that includes it. Nothing here changes the old memory or the model."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from layerkeep.calling.independence import require_independent_samples
from layerkeep.calling.measuring import unfrozen
from layerkeep.calling.objective import Objective
from layerkeep.calling.precision import full_precision
from layerkeep.calling.probes import Probes
from layerkeep.calling.sampling import Sample
from layerkeep.curvature.fisher.diagonal import reached_anywhere, refuse_overflow
from layerkeep.curvature.hessian.sensitivity import top_eigenvalues
from layerkeep.layers import Layer, extend_layers, find_layers
from layerkeep.layers.order import order_of_use
from layerkeep.protection import batchnorm
from layerkeep.protection.adapter_terms import AdapterTerm
from layerkeep.protection.calibration import drift_factor
from layerkeep.protection.deep_calibration import concert_factor
from layerkeep.protection.gates import with_gated_branches
from layerkeep.protection.importances.registry import FinishedTask
from layerkeep.protection.memory import ConsolidatedTask, Memory
from layerkeep.protection.model_check import frozen_fingerprints
from layerkeep.protection.probe_state import encode_probes
from layerkeep.protection.protector import Protector
from layerkeep.protection.settings import KeeperSettings
from layerkeep.protection.stand_ins import record_stand_ins, stand_ins_of
from layerkeep.protection.task_probes import Split, TaskProbes
from layerkeep.protection.terms import Term, count_blocks
from layerkeep.schedules import Measured, layer_weights, relative_to_median
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.wrappers import named_parameters

_CALIBRATION_BATCHES = 3
_CALIBRATION_BATCH_SIZE = 64


@dataclass
class Consolidation:
    """Runs inside `measuring` and `gathering`."""

    protector: Protector
    settings: KeeperSettings
    objective: Objective
    split: Split
    task: ConsolidatedTask
    has_forward: bool
    may_make_stand_ins: bool
    """Whether the user has left the choice of probes to us."""

    @property
    def sample(self) -> Sample | None:
        """None for an importance that was given no data."""
        return self.split.importance

    def run(self) -> Memory:
        settings, old = self.settings, self.protector.memory
        parameters = self.protector.parameters()
        if measured := (self.sample if settings.method.needs_data else self.split.measuring):
            require_independent_samples(self.objective, measured)
        # What was trained in this task has a path, also if it has been frozen since.
        trained = self.protector.training.paths.path
        with unfrozen(value for name, value in parameters.items() if name in trained):
            layers, batchnorms, used = self._survey(parameters)
        layer_weights(settings.schedule, layers)
        finished = FinishedTask(
            self.task,
            self.objective,
            self.sample,
            parameters,
            layers,
            old,
            self.protector.training.paths,
            settings.decay,
            settings.anchor == "each",
            self.protector.binding.placement,
        )
        terms = settings.method.measure(finished)
        if settings.method.is_quadratic and not (terms or finished.adapters):
            raise LayerkeepError(
                "The outputs depend on no trainable parameter, so there is nothing to protect. "
                "Check that forward= uses the model it is given, without no_grad or detach."
            )
        for term in terms:
            refuse_overflow(term.names[0], term.anchor)
        if settings.method.needs_data:
            again = partial(settings.method.measure, replace(finished))
            terms = with_gated_branches(terms, again, parameters, self.task.seed)
        probes = self._probes()
        factor = self._mean_drift_factor(terms, finished.adapters, parameters)
        concert = self._mean_concert_factor(terms, parameters)
        terms = self._with_earlier(terms, parameters)
        protected = {name for term in terms for name in term.names}
        frozen = [
            name for name, value in parameters.items() if not value.requires_grad and name not in protected
        ] * settings.method.is_quadratic  # probes see a change in any weight
        return Memory(
            tasks=[*old.tasks, replace(self.task, likelihood=self.objective.likelihood)],
            layers=layers,
            terms=terms,
            batchnorms=sorted({*old.batchnorms, *batchnorms}),
            path_scores=old.path_scores | finished.path_scores,
            drift_factor=factor,
            concert_factor=concert,
            adapters=self._with_earlier_adapters(finished.adapters),
            probes=probes,
            frozen=frozen,
            stand_ins=self._stand_ins(),
            fingerprints=frozen_fingerprints(parameters, frozen, used, old),
            relative_eigenvalues=self._relative_eigenvalues(layers, parameters),
        )

    def _survey(self, parameters: Mapping[str, Tensor]) -> tuple[list[Layer], set[str], set[str] | None]:
        """The layers, and the BatchNorm layers and (given data) the parameters that the task uses."""
        model, sample = self.objective.model, self.sample
        if sample is None:
            found, batchnorms, used = (
                self._find_layers(None),
                set(batchnorm.with_running_statistics(model)),
                None,
            )
        else:
            order: dict[str, int] = {}

            def run() -> None:
                batch = sample.first(2).batch
                order.update(order_of_use(parameters, lambda: self.objective.predict(batch)))

            with sample.ranks.together(), batchnorm.recording_use(model) as batchnorms:
                found = self._find_layers(run)
            found = sample.ranks.gather(found)[0]
            batchnorms, used = reached_anywhere(sample, batchnorms), reached_anywhere(sample, order)
        # The state keeps the names that parameters had when it first met them.
        names = _renaming(named_parameters(model), parameters)
        found = [
            replace(layer, parameters=tuple(names[name] for name in layer.parameters)) for layer in found
        ]
        return extend_layers(self.protector.memory.layers, found), batchnorms, used

    def _find_layers(self, run: Callable[[], object] | None) -> list[Layer]:
        spec = self.settings.layers
        try:
            return find_layers(self.objective.model, spec, run)
        except LayerkeepError:
            if isinstance(spec, str) or not self.protector.memory.layers:
                raise
        # The patterns fitted before the model grew. What they did not foresee is placed automatically.
        return find_layers(self.objective.model, "block", run)

    def _mean_drift_factor(
        self, terms: Sequence[Term], adapters: Sequence[AdapterTerm], parameters: Mapping[str, Tensor]
    ) -> float:
        """The geometric mean over the tasks for which it could be measured."""
        old, factor = self.protector.memory, None
        if adapters or self.split.measuring:
            # Trial moves would cost more than the curvature did, and with probes the drift is measured.
            factor = math.sqrt(max(1, count_blocks(terms) + len(adapters)))
        elif self.settings.method.is_curvature and self.sample:
            try:
                factor = drift_factor(self.objective, self.sample, terms, parameters, self.task.seed)
            except LayerkeepError:
                if not self.objective.is_likelihood_optional:
                    raise
                self.objective.likelihood = None
        newest = 1 / (len(old.tasks) + 1)
        return (
            old.drift_factor if factor is None else float(old.drift_factor ** (1 - newest) * factor**newest)
        )

    def _mean_concert_factor(self, terms: Sequence[Term], parameters: Mapping[str, Tensor]) -> float | None:
        memory = self.protector.memory
        old, newest = memory.concert_factor, 1 / (len(memory.tasks) + 1)
        if self.sample is None or self.split.measuring:
            return old
        has_budget = self.settings.budget is not None
        new = concert_factor(self.objective, self.sample, terms, parameters, self.task.seed, has_budget)
        return float(old ** (1 - newest) * new**newest) if old and new else new or old

    def _with_earlier(self, terms: list[Term], parameters: Mapping[str, Tensor]) -> list[Term]:
        settings = self.settings
        own_anchors = settings.anchor == "each"
        new, result = {term.names: term for term in terms}, []
        for old in self.protector.memory.terms:
            if (term := new.pop(old.names, None)) is None:
                term = old.anchored(parameters, own_anchors)
            elif settings.adds_tasks_up:
                term = old.plus(term, settings.decay, own_anchors, settings.method.is_curvature)
            result.append(term.follow(parameters[term.names[0]], self.protector.binding.placement))
        return result + list(new.values())

    def _with_earlier_adapters(self, terms: list[AdapterTerm]) -> list[AdapterTerm]:
        layers = self.protector.binding.adapters.modules
        by_module = {
            old.module: replace(
                AdapterTerm.at_present(old.module, old.layer, old.curvature, layers[old.module]),
                undecayed=old.undecayed,
            )
            for old in self.protector.memory.adapters
        }
        return list((by_module | {term.module: term for term in terms}).values())

    def _probes(self) -> dict[str, TaskProbes]:
        """Drift counts from the last consolidation, so the earlier tasks' probes are recorded again."""
        protector, seed = self.protector, self.task.seed
        keep_targets = self.settings.anchor == "each"
        probes = {
            name: old.recorded_again(objective, seed, keep_targets)
            for name, (objective, old) in protector.probes().items()
        }
        if new := self.split.record(self.objective, seed, self.has_forward):
            encode_probes(new, "", {})  # what cannot be saved is refused now, while the data is at hand
            probes[self.task.name] = new
        return probes

    def _stand_ins(self) -> dict[str, TaskProbes]:
        protector, seed = self.protector, self.task.seed
        found = {
            name: replace(protector.memory.stand_ins[name], measuring=old.recorded_again(objective, seed))
            for name, (objective, old) in stand_ins_of(protector).items()
        }
        is_wanted = (
            protector.settings.budget and self.objective.likelihood and not protector.binding.is_sharded()
        )
        sample = self.sample if is_wanted and self.may_make_stand_ins and not self.split.measuring else None
        if sample and (new := record_stand_ins(self.objective, sample, seed)):
            found[self.task.name] = TaskProbes(new, Probes(), self.has_forward)
        return found

    def _relative_eigenvalues(
        self, layers: Sequence[Layer], parameters: Mapping[str, Tensor]
    ) -> dict[str, float] | None:
        schedule, last = self.settings.schedule, self.protector.memory.relative_eigenvalues
        if (
            not isinstance(schedule, Measured)
            or self.sample is None
            or (last is not None and not schedule.remeasure)
        ):
            return last
        trainable = {name: value for name, value in parameters.items() if value.requires_grad}
        names = _renaming(trainable, named_parameters(self.objective.model))
        present = [
            replace(layer, parameters=own)
            for layer in layers
            if (own := tuple(names[name] for name in layer.parameters if name in names))
        ]
        stop = _CALIBRATION_BATCHES * _CALIBRATION_BATCH_SIZE
        parts = [
            self.sample.part(start, stop, _CALIBRATION_BATCHES)
            for start in range(min(_CALIBRATION_BATCHES, self.sample.size))
        ]
        with full_precision(self.objective.model, copy_frozen=False):
            measurements = [top_eigenvalues(self.objective, part, present, self.task.seed) for part in parts]
        means = {
            layer.name: statistics.fmean(found[layer.name] for found in measurements) for layer in present
        }
        return (last or {}) | relative_to_median(means)


def _renaming(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> dict[str, str]:
    by_identity = {id(value): name for name, value in target.items()}
    return {name: by_identity[id(value)] for name, value in source.items()}
