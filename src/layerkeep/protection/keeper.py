"""The front door: remember what a model knows, and protect it while the model learns more."""

import copy
import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from layerkeep.calling.batches import Batch
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Forward
from layerkeep.calling.prediction import Loss
from layerkeep.kinds import kind_of, likelihood_under_a_new_head, objective_of
from layerkeep.kinds.stand_ins import USUAL_SAMPLES, StandIns, as_stand_ins
from layerkeep.layers import LayerSpec
from layerkeep.protection import saving
from layerkeep.protection.batchnorm import StatisticsLock
from layerkeep.protection.consolidation import Consolidation
from layerkeep.protection.forecast import Forecast, forecast_drift
from layerkeep.protection.memory import ConsolidatedTask, Memory
from layerkeep.protection.placement import Placement
from layerkeep.protection.protector import Protector
from layerkeep.protection.settings import DEFAULT_DISTILLATION, KeeperSettings
from layerkeep.protection.stepping.handle import Handle
from layerkeep.protection.stepping.step import ProtectedStep
from layerkeep.protection.strength import strength_rule
from layerkeep.protection.strength.fixed import with_default_strength
from layerkeep.protection.task_probes import split_data
from layerkeep.protection.terms import KroneckerTerm
from layerkeep.protection.training_state import TrainingState
from layerkeep.schedules import Measured, Schedule, checked_schedule
from layerkeep.system.checks import check_count
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LayerkeepError, LockedError, warn
from layerkeep.system.sharding.gathering import gathering
from layerkeep.system.user_text import quoted_listing
from layerkeep.system.wrappers import named_parameters

if TYPE_CHECKING:
    from torch.distributed.checkpoint.storage import StorageReader

Forwards = Forward | Mapping[str, Forward]


class Keeper:
    """Protects what `model` has learned, with the penalty ½ Σ_ℓ λ_ℓ Δ_ℓᵀ P_ℓ Δ_ℓ.

    Δ is the distance from the anchor, P the importance, and λ_ℓ the strength times the schedule's weight.

    Args:
        importance: "kronecker", "fisher", "empirical-fisher", "si", "mas", "rwalk", "l2", or "probes" for
            the KL term alone. By default "kronecker", and "probes" for stand-ins `near=` a new task.
        schedule: Weights by layer; uniform by default.
        strength: λ; by default the importance's own, which the first consolidation raises for a deep model.
        budget: In place of a strength, the drift in nats that each new task may cause on the old ones.
        layers: "module", "block", "stage", or {name: [module or parameter name patterns]}.
        decay: The factor on the earlier tasks' importance at each consolidation (online EWC).
        anchor: "last" pulls towards the last consolidation, "each" towards each task's own weights.
        batchnorm: "freeze" keeps consolidated BatchNorm statistics as they are; "update" lets them move.
        distillation: The weight of the KL term on probes, as a multiple of the strength. With 0, probes
            only measure.
        state_device: "cpu" lets the state rest there, and come to the weights' device a piece at a time.
        state_dtype: torch.bfloat16 lets the importances rest in half the memory. Neither of these is saved.

    Examples:
        >>> import torch, layerkeep as lk
        >>> model = torch.nn.Linear(4, 3)
        >>> old, new = [(torch.randn(64, 4), torch.randint(3, (64,))) for _ in range(2)]
        >>> keeper = lk.Keeper(model)
        >>> keeper.consolidate([old])
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with keeper.attach(optimizer):
        ...     torch.nn.functional.cross_entropy(model(new[0]), new[1]).backward()
        ...     optimizer.step()
        >>> 0 < keeper.forecast().total < 0.01
        True
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        importance: str | None = None,
        schedule: Schedule | None = None,
        strength: float | None = None,
        budget: float | None = None,
        layers: LayerSpec = "block",
        decay: float = 1.0,
        anchor: str = "last",
        batchnorm: str = "freeze",
        distillation: float = DEFAULT_DISTILLATION,
        state_device: torch.device | str | None = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        if not named_parameters(model, sharded=True):
            raise LayerkeepError("The model has no parameters to protect. Give the module that is trained.")
        settings = KeeperSettings(
            "kronecker" if importance is None else importance,
            checked_schedule(schedule),
            strength,
            budget,
            layers,
            decay,
            anchor,
            batchnorm,
            distillation,
        )
        self._protector = Protector(model, settings, Placement.checked(state_device, state_dtype))
        self._statistics = StatisticsLock()
        self._step: ProtectedStep | None = None
        self._is_closed, self._chooses_importance = False, importance is None

    @property
    def tasks(self) -> tuple[str, ...]:
        """The names of the consolidated tasks, oldest first."""
        return tuple(task.name for task in self._protector.memory.tasks)

    @property
    def layer_weights(self) -> dict[str, float]:
        """The schedule's weight for each layer, shallow to deep. Empty until the first consolidation."""
        return dict(self._protector.layer_weights)

    @property
    def structure(self) -> dict[str, str]:
        """For each protected parameter, the form of its importance: "kronecker" or "diagonal"."""
        memory = self._protector.memory
        with suppress(LayerkeepError):  # a model that no longer fits is named where it matters
            self._protector.parameters()
        return {
            name: "kronecker" if isinstance(term, KroneckerTerm) else "diagonal"
            for term in memory.terms
            for name in term.names
        } | {
            name: "kronecker"
            for term in memory.adapters
            for up, down, _ in term.factors
            for name in (down, up)
        }

    @property
    def is_sharded(self) -> bool:
        """Whether the model is sharded. Then the ranks share one state, and all take part in every call."""
        return self._protector.binding.is_sharded()

    @property
    def can_forecast(self) -> bool:
        """Whether there is an old task, and curvature or probes to measure its drift with."""
        with self._protector.guarding("forecasting"):
            return self._protector.forecast_obstacle() is None

    @property
    def strength(self) -> float:
        """λ, or under a budget the value it has at present. Setting it ends the budget."""
        return strength_rule(self._protector).value

    @strength.setter
    def strength(self, strength: float) -> None:
        self._change(self._protector.settings.with_amount(strength=strength))

    @property
    def budget(self) -> float | None:
        """The drift allowed to each new task. Setting it replaces the strength."""
        return self._protector.settings.budget

    @budget.setter
    def budget(self, budget: float | None) -> None:
        if budget is not None or self.budget is not None:
            self._change(self._protector.settings.with_amount(budget=budget))

    @property
    def distillation(self) -> float:
        """The weight of the KL term on probes, as a multiple of the strength."""
        return self._protector.settings.distillation

    @distillation.setter
    def distillation(self, distillation: float) -> None:
        self._change(replace(self._protector.settings, distillation=distillation))

    @property
    def schedule(self) -> Schedule:
        """The weights by layer."""
        return copy.copy(self._protector.settings.schedule)

    @schedule.setter
    def schedule(self, schedule: Schedule) -> None:
        memory = self._protector.memory
        if isinstance(schedule, Measured) and memory.tasks and memory.relative_eigenvalues is None:
            raise LayerkeepError(
                "Measured needs the layers' eigenvalues, which were not measured while the old data was "
                "here. To keep that choice open, consolidate with schedule=Measured(0), which weighs all "
                "layers alike."
            )
        self._change(replace(self._protector.settings, schedule=schedule))

    def consolidate(
        self,
        data: Iterable[Batch] | None = None,
        *,
        samples: int | None = 1000,
        name: str | None = None,
        forward: Forward | None = None,
        likelihood: str | None = None,
        loss: Loss | None = None,
        exact: bool = False,
        seed: int = 0,
        distributed: bool = True,
        probes: int | Iterable[Batch] | None = None,
        near: Iterable[Batch] | None = None,
        tokenizer: Any = None,
    ) -> None:
        """Add the task that the model has just learned. A call that fails changes nothing.

        Args:
            data: Batches of the task. "si", "rwalk" and "l2" can do without.
            samples: How many to draw, uniformly; None for all.
            name: The task's name; by default "task 1", "task 2" and so on.
            forward: (model, batch) -> outputs, for any other call or to select a head.
            likelihood: "categorical", "bernoulli", "gaussian", "cosine", "causal-lm" or "masked-lm"; else
                inferred. Several outputs take one each, as in "categorical+gaussian".
            loss: (outputs, targets) -> one loss a sample, for "empirical-fisher" and a Measured schedule.
            exact: Sum the Fisher over all classes, at one backward pass each.
            seed: For the draw of samples and labels.
            distributed: Under torch.distributed every rank makes this call and they share the work.
                With False, this process measures alone.
            probes: How many samples to set aside as probes, or batches of their own, best from validation
                data. Probes are kept in the state. Half measure the drift, and half are trained on to hold
                it down. By default only stand-ins give probes.
            near: In place of `data`, batches of the task that comes next. Inputs near these then stand in
                for the old data of a stock model, as under `KeeperCallback()`. They are at most 160.
            tokenizer: For stand-ins that are text.
        """
        protector = self._open(distributed)
        name = self._new_task_name(name)
        settings = protector.settings
        if near is not None:
            if data is not None:
                raise LayerkeepError(
                    "near= makes what stands in for the old data. Give it or data, not both."
                )
            count = USUAL_SAMPLES if samples is None else min(samples, USUAL_SAMPLES)
            check_count("samples", count, 2)
            whole = protector.binding.model
            likelihood = likelihood or (None if forward else likelihood_under_a_new_head(whole))
            data = as_stand_ins(
                kind_of(whole, likelihood).stand_in(whole, tokenizer, count, seed, near), seed
            )
        if self._chooses_importance and not (self.tasks and settings.method.is_quadratic):
            needs_no_curvature = isinstance(data, StandIns) and data.has_near and not data.own and not exact
            settings = settings.with_default_importance(needs_no_curvature and probes is None)
        settings.check_consolidation(data is not None, loss is not None, exact)
        model = protector.binding.model
        objective = objective_of(model, forward, likelihood, loss)
        step = self._attached_step()
        ranks = Ranks.current() if distributed else Ranks()
        with protector.guarding("consolidating", "Lower the size of the data's batches.", ranks):
            protector.binding.adapters.look_again()
            if protector.settings.anchor == "each":  # otherwise the present weights become the anchors
                protector.model_check.in_full(protector.memory, may_refuse=True)
            with step.settled() if step else nullcontext(), measuring(model), gathering(model):
                split = split_data(data, probes, samples, seed, distributed, settings.method.is_quadratic)
                if sample := split.importance or split.measuring:
                    objective.survey(chunk.batch for chunk in sample)
                size = split.importance.size if split.importance else 0
                task = ConsolidatedTask(name, size, int(seed), likelihood, bool(exact))
                memory = Consolidation(
                    protector,
                    settings,
                    objective,
                    split.within(objective),
                    task,
                    bool(forward),
                    probes is None,
                ).run()
                ranks.meet()  # so that either all ranks gain the task, or none
                protector.adopt(with_default_strength(settings, memory), memory, TrainingState())
            if not protector.binding.placement.is_plain:
                protector.parameters()  # puts the rest of the state in its place
        if forward and name in memory.probes | memory.stand_ins:
            protector.forwards[name] = forward
        self._follow_memory(trust_weights=False)

    def attach(self, optimizer: Optimizer, *, distributed: bool = True) -> Handle:
        """Protect every `optimizer.step()` until `handle.remove()`.

        Args:
            distributed: Under torch.distributed the ranks share each step's probes, so all of them must
                attach and step together. With False, this process trains alone.
        """
        protector = self._open(distributed)
        if self._attached_step():
            raise LayerkeepError(
                "This Keeper is already attached, and a second attach() would apply protection twice. "
                "Call remove() on the first handle. For several optimizers, use penalty()."
            )
        protector.binding.adapters.look_again()
        self._hold_statistics()
        with protector.guarding("attaching"):
            self._step = ProtectedStep(protector, optimizer, Ranks.current() if distributed else Ranks())
        return Handle(self._step)

    def penalty(self) -> Tensor:
        """The quadratic penalty, to add to the loss in place of `attach`. It has no KL term.

        Under no_grad it can always be read.
        """
        protector = self._open()
        if not torch.is_grad_enabled():
            with protector.guarding("computing the penalty"):
                return protector.penalty(protector.parameters(), self.strength)
        if self._attached_step():
            raise LayerkeepError(
                "penalty() on an attached Keeper would apply protection twice. Use attach() or penalty(), "
                "not both. To log the value, call penalty() under torch.no_grad()."
            )
        if self.budget is not None:
            raise LayerkeepError("A budget needs attach(optimizer). Use that, or give a strength.")
        with protector.guarding("computing the penalty"):
            return protector.penalty(protector.parameters_to_protect(), self.strength)

    def forecast(self, *, samples: int | None = None) -> Forecast:
        """How far the old tasks' predictions have drifted since the last consolidation. Needs no data.

        Args:
            samples: With probes, the most of each task's to run. By default, all that measure.
        """
        protector, memory = self._protector, self._protector.memory
        if samples is not None:
            check_count("samples", samples)
        with protector.guarding("forecasting", "Lower samples=." if memory.probes else ""):
            if obstacle := protector.forecast_obstacle():
                raise LayerkeepError(obstacle)
            if len(memory.probes) < len(memory.tasks):  # probes measure the drift in any weight
                protector.warn_of_unseen_drift()
                if exposed := protector.binding.exposed(memory, protector.parameters()):
                    protector.binding.warn_once(
                        f"{quoted_listing(exposed)}: frozen at consolidation, or added to protected layers "
                        "since. The forecast counts their moves only from the first protected step."
                    )
            return forecast_drift(protector, samples)

    def state_dict(self, *, whole: bool | None = None) -> dict[str, Tensor]:
        """A copy of the whole state, settings included, as a flat mapping of CPU tensors.

        Args:
            whole: For a sharded model, True gives every rank all of it, and False gives DTensors, which
                torch.distributed.checkpoint saves. By default it is whole only under Accelerate.
        """
        return saving.sealed(self._protector, whole)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *, forward: Forwards | None = None) -> None:
        """Replace the whole state, settings included, after checking it against the model.

        Args:
            forward: For probes that were consolidated with `forward=`: that function, or one by task name.
        """
        self._restore(state_dict, "The state_dict", forward)

    def resume(
        self, state_dict: Mapping[str, Tensor], *, key: str | None = None, forward: Forwards | None = None
    ) -> None:
        """As `load_state_dict`, for a checkpoint. It refuses to drop a task, and names changed settings.

        Args:
            key: For a state that was saved as `shared`: the `key` of the self-generated text, or of any that
                is written from the same rows. A Keeper that has consolidated such text knows it.
            forward: As in `load_state_dict`.
        """
        before = self._protector.settings if self.tasks else None
        self._restore(state_dict, "The checkpoint", forward, keeping=self.tasks, key=key)
        if before and (changes := self._protector.settings.changes_from(before)):
            warn(
                f"The run goes on with the checkpoint's {changes}. To change that, load the checkpoint's "
                "weights and start a new run."
            )

    def save(self, path: str | os.PathLike[str], *, shared: bool = False) -> None:
        """Write the state to a safetensors file, all or nothing. The model's weights are saved apart.

        Args:
            shared: Lock the stand-ins that hold inputs of yours, for a file that others may get.
        """
        saving.write(self._protector, path, shared)

    @classmethod
    def load(
        cls,
        path: "str | os.PathLike[str] | StorageReader",
        model: nn.Module,
        *,
        forward: Forwards | None = None,
        state_device: torch.device | str | None = None,
        state_dtype: torch.dtype | None = None,
    ) -> Self:
        """The Keeper saved at `path`, protecting `model`. `forward` is as in `load_state_dict`.

        In place of a path, give a reader of torch.distributed.checkpoint, whatever number of ranks wrote it.
        """
        keeper = cls(model, state_device=state_device, state_dtype=state_dtype)
        with keeper._open().guarding("loading the state"):
            source = str(path) if isinstance(path, str | os.PathLike) else "The checkpoint"
            keeper._restore(saving.read(keeper._protector, path), source, forward)
        return keeper

    def close(self) -> None:
        """Take every hook off the model and the optimizer. The state can still be read and saved."""
        self._is_closed = True
        self._statistics.hold(self._protector.binding.model, [])
        if self._step:
            self._step.detach()

    def __repr__(self) -> str:
        settings = self._protector.settings
        amount = f"strength={self.strength:g}" if self.budget is None else f"budget={self.budget:g}"
        return (
            f"Keeper(importance={settings.importance!r}, {amount}, "
            f"schedule={settings.schedule}, tasks={self.tasks})"
        )

    def _open(self, distributed: bool = True) -> Protector:
        if self._is_closed:
            raise LayerkeepError(
                "This Keeper is closed. Make a new one, and give it this one's state_dict()."
            )
        if self._protector.binding.is_sharded():
            self._protector.settings.check_sharded(distributed)
        return self._protector

    def _attached_step(self) -> ProtectedStep | None:
        return self._step if self._step and self._step.is_attached else None

    def _new_task_name(self, name: str | None) -> str:
        if name is None:
            names = (f"task {number}" for number in range(len(self.tasks) + 1, 2 * len(self.tasks) + 2))
            return next(name for name in names if name not in self.tasks)
        if not isinstance(name, str):
            raise LayerkeepError(f"name must be a string; got {name!r}.")
        if name in self.tasks:
            raise LayerkeepError(
                f"The task {name!r} is already consolidated. Give the new task its own name."
            )
        return name

    def _change(self, settings: KeeperSettings) -> None:
        self._adopt(settings, self._protector.memory, self._protector.training)

    def _restore(
        self,
        sealed: Mapping[str, Tensor],
        source: str,
        forward: Forwards | None,
        keeping: Iterable[str] | None = None,
        key: str | None = None,
    ) -> None:
        """`keeping` is given for a resume, which must lose nothing."""
        with self._open().guarding("loading the state"):
            settings, memory, training, grown, is_whole = saving.opened(self._protector, sealed, source, key)
            if not is_whole:
                cause = (
                    f"{source} has locked probes, which open only with the data that they were written from."
                )
                if keeping is not None or not (memory.has_quadratic or memory.has_training_probes):
                    raise LockedError(f"{cause} Give the same data, or consolidate the same text first.")
                warn(f"{cause} Only the general ones were loaded, so consolidate again before you train.")
            if lost := [name for name in keeping or () if all(task.name != name for task in memory.tasks)]:
                raise LayerkeepError(
                    f"{source} is from before {lost[0]!r} was consolidated, so resuming would leave that "
                    "task unprotected. Train a new task without resuming, or resume with a fresh Keeper."
                )
            self._protector.binding.check_loaded(memory, grown)
            self._protector.ranks.meet()
            self._adopt(settings, memory, training)
        if forward is not None:
            by_task = forward if isinstance(forward, Mapping) else dict.fromkeys(self.tasks, forward)
            self._protector.forwards |= by_task
        self._follow_memory(trust_weights=True)

    def _follow_memory(self, trust_weights: bool) -> None:
        self._hold_statistics()
        if step := self._attached_step():
            step.follow_memory(trust_weights)

    def _adopt(self, settings: KeeperSettings, memory: Memory, training: TrainingState) -> None:
        if step := self._attached_step():
            step.check(settings)
        self._protector.adopt(with_default_strength(settings, memory), memory, training)

    def _hold_statistics(self) -> None:
        protector = self._protector
        names = protector.memory.batchnorms if protector.settings.batchnorm == "freeze" else []
        self._statistics.hold(protector.binding.model, names)
