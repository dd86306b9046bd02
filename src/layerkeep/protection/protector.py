"""A Keeper's state, bound to its model: the quadratic and what follows from it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from layerkeep.calling.objective import Forward, Objective
from layerkeep.calling.prediction import working_dtype
from layerkeep.kinds import objective_of
from layerkeep.protection.adapter_terms import adapter_energies
from layerkeep.protection.binding import Binding
from layerkeep.protection.holding import with_holds
from layerkeep.protection.memory import Memory
from layerkeep.protection.model_check import ModelCheck
from layerkeep.protection.placement import Placement
from layerkeep.protection.settings import KeeperSettings
from layerkeep.protection.task_probes import TaskProbes
from layerkeep.protection.terms import Term
from layerkeep.protection.training_state import TrainingState
from layerkeep.schedules import layer_weights
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.out_of_memory import explaining_memory
from layerkeep.system.user_text import quoted_listing


class Protector:
    def __init__(self, model: nn.Module, settings: KeeperSettings, placement: Placement) -> None:
        self.binding = Binding(model, placement)
        self.model_check = ModelCheck(self.binding)
        self.forwards: dict[str, Forward] = {}
        """By task, for the probes that need one."""
        self.fewest_probes = 0
        """A step, where the length of the present run asks for more than usual."""
        self.adopt(settings, Memory(), TrainingState())

    def adopt(self, settings: KeeperSettings, memory: Memory, training: TrainingState) -> None:
        """Take on a whole new state, or fail and keep the old."""
        weights: dict[str, float] = {}
        if memory.tasks:
            weights = layer_weights(settings.schedule, memory.layers, memory.relative_eigenvalues)
        term_weights = [weights[layer] for layer in memory.term_layers()]
        self.settings, self.memory, self.training = settings, memory, training
        self.layer_weights, self.term_weights = weights, term_weights
        if self.binding.placement.mesh is None:
            self.binding.held_whole = memory

    @property
    def adapter_weights(self) -> list[float]:
        return [self.layer_weights[term.layer] for term in self.memory.adapters]

    def parameter_weights(self) -> dict[str, float]:
        """The schedule's weight by parameter, for those that it knows."""
        weights = {
            name: self.layer_weights[layer.name] for layer in self.memory.layers for name in layer.parameters
        }
        for term, weight in zip(self.memory.adapters, self.adapter_weights, strict=True):
            weights |= {name: weight for up, down, _ in term.factors for name in (up, down)}
        return weights

    def probes(self) -> dict[str, tuple[Objective, TaskProbes]]:
        """By task, with the way to call the model on them."""
        found = {}
        for task in self.memory.tasks:
            if (probes := self.memory.probes.get(task.name)) is None:
                continue
            if probes.needs_forward and task.name not in self.forwards:
                raise LayerkeepError(
                    f"The probes of {task.name!r} were run through forward=, which a state cannot hold. "
                    "Give it again, as in Keeper.load(path, model, forward=...)."
                )
            forward = self.forwards[task.name] if probes.needs_forward else None
            found[task.name] = objective_of(self.binding.model, forward, task.likelihood), probes
        return found

    def parameters(self) -> dict[str, nn.Parameter]:
        return self.binding.parameters(self.memory)

    def parameters_to_protect(self, has_kl_term: bool = False) -> dict[str, nn.Parameter]:
        """As `parameters`, before they are trained. Whatever would go unprotected is held or refused."""
        parameters, memory = self.parameters(), self.memory
        if not memory.tasks and not self.settings.method.record_step:
            raise LayerkeepError(
                "Nothing is consolidated yet, so nothing is protected. Train the first task without the "
                "Keeper, and then call keeper.consolidate(data). Under Trainer, KeeperCallback() without a "
                "Keeper does that for a stock model."
            )
        self.model_check.in_turn(memory, parameters)
        if self.settings.budget is not None:
            self._require_visible_drift()
        if has_kl_term:  # which reaches every weight that the probes do
            return parameters
        if memory.tasks and not memory.has_quadratic:
            raise LayerkeepError(
                "This Keeper protects only by the KL term on its probes, which is not at work here. Use "
                "attach(optimizer), with a distillation above 0, or give the Keeper importance='kronecker'."
            )
        if exposed := self.binding.exposed(memory, parameters):
            self._hold(exposed, parameters)
        return parameters

    def _require_visible_drift(self) -> None:
        may_hide = self.model_check.has_changed or self.binding.computed
        if may_hide and (obstacle := self.forecast_obstacle()):
            raise LayerkeepError(f"The budget cannot be kept. {obstacle}")
        for name, stand_ins in self.memory.stand_ins.items():
            if stand_ins.needs_forward and name not in self.forwards and not self.binding.is_sharded():
                raise LayerkeepError(
                    f"The budget cannot be kept. {name!r} was consolidated with forward=, which a state "
                    "cannot hold. Give it again, as in Keeper.load(path, model, forward=...)."
                )

    def _hold(self, names: list[str], parameters: Mapping[str, Tensor]) -> None:
        cause = f"{quoted_listing(names)}: frozen at consolidation, or added to protected layers since"
        remedy = "Consolidate the old data with them trainable, or give it probes= and use attach()."
        if not any(parameters[name].requires_grad for name in self.memory.protected_names()):
            raise LayerkeepError(f"{cause}, so the Keeper can protect nothing that trains. {remedy}")
        memory = with_holds(self.memory, names, parameters, self.binding.placement)
        self.adopt(self.settings, memory, self.training)
        self.binding.warn_once(
            f"{cause}, so their importance is unknown. They are held near their present values in every "
            f"direction, and will learn little. {remedy}"
        )

    def forecast_obstacle(self) -> str | None:
        """Why the drift can be neither measured nor extrapolated."""
        memory, settings = self.memory, self.settings
        if memory.tasks and len(memory.probes) == len(memory.tasks):
            return None
        if not settings.method.is_curvature:
            return settings.without_curvature("Without probes, the forecast")
        if not memory.tasks:
            return "There is no old task to forecast for. Call consolidate(data) first."
        if changed := self.model_check.changed_frozen_weights(memory) or self.binding.computed:
            return (
                f"{quoted_listing(changed)}: frozen, and changed since the last consolidation, or else "
                "reparametrised. Without probes the forecast cannot see that drift. Compare the two models "
                "with layerkeep.audit, or consolidate again."
            )
        return None

    def warn_of_unseen_drift(self) -> None:
        if self.settings.batchnorm == "update" and self.memory.batchnorms:
            self.binding.warn_once(
                "With batchnorm='update' the BatchNorm statistics move, and neither the forecast nor a "
                "budget can see the drift that causes. Use batchnorm='freeze' to have it covered."
            )

    @property
    def ranks(self) -> Ranks:
        """Those that share the model and the state."""
        return Ranks.current() if self.binding.is_sharded() else Ranks()

    def agreed(self, number: float) -> float:
        """The first rank's. Ranks that share a state must branch alike, whatever their arithmetic."""
        return self.ranks.gather(number)[0]

    @contextmanager
    def guarding(self, activity: str, remedy: str = "", ranks: Ranks | None = None) -> Iterator[None]:
        """A failure on one rank stops all of them, and a lack of memory says what to lower."""
        placement = self.binding.placement
        if placement.device is None:
            remedy += " To let the state rest elsewhere, give the Keeper state_device='cpu' or state_dtype."
        remedy = remedy.strip() or "Train fewer weights, or shard the model."
        with (ranks or self.ranks).watching(), explaining_memory(activity, remedy):
            yield

    def penalty(self, parameters: Mapping[str, Tensor], strength: float) -> Tensor:
        first, memory = next(iter(parameters.values())), self.memory
        total = torch.zeros((), dtype=working_dtype(first.dtype), device=first.device)
        total.requires_grad_(torch.is_grad_enabled())

        def energy_of(term: Term) -> Tensor:
            return term.energy(term.read(parameters) - term.centre, term.values) + term.offset

        # A state that rests elsewhere is fetched again in the backward pass, and not held until then.
        is_held = self.binding.placement.is_plain or not torch.is_grad_enabled()
        with torch.autocast(first.device.type, enabled=False):
            energies = [
                energy_of(term) if is_held else checkpoint(energy_of, term, use_reentrant=False)
                for term in memory.terms
            ]
            energies += adapter_energies(memory.adapters, parameters)
            for energy, weight in zip(energies, self.term_weights + self.adapter_weights, strict=True):
                total = total + strength * weight * energy.to(total.device)
        return total
