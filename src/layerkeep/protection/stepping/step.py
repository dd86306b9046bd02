"""One protected `optimizer.step()`, from top to bottom."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from layerkeep.protection.forecast import energy_by_layer
from layerkeep.protection.path_integrals import PathRecorder
from layerkeep.protection.protector import Protector
from layerkeep.protection.settings import KeeperSettings
from layerkeep.protection.stepping.distillation import Distillation
from layerkeep.protection.stepping.gradients import add_to_gradients, ascending_ids, gradient_norm
from layerkeep.protection.stepping.hooks import held_ids, hook_steps, innermost
from layerkeep.protection.stepping.outside_changes import OutsideChanges
from layerkeep.protection.stepping.pulls.adapters import AdapterPull, start_from_here
from layerkeep.protection.stepping.pulls.blocks import BlockPull, wait_for_pull
from layerkeep.protection.stepping.pulls.context import PullContext, pulling
from layerkeep.protection.stepping.pulls.diagonal import DiagonalPull
from layerkeep.protection.stepping.pulls.step_sizes import StepSizes, has_known_step_size
from layerkeep.protection.stepping.unprotected_steps import UnprotectedSteps
from layerkeep.protection.strength import strength_rule
from layerkeep.protection.training_state import PullState
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.sharding.shards import local_part


class ProtectedStep:
    """The optimizer's hooks call `before_update` and `after_update`, whose stages follow them in order.

    The KL term on probes joins the gradient. The quadratic is applied after the update, as a pull that never
    overshoots. Only where the optimizer's step size is unknown does it join the gradient too.
    """

    def __init__(self, protector: Protector, optimizer: object, ranks: Ranks) -> None:
        self._protector, self._optimizer, self._ranks = protector, innermost(optimizer), ranks
        self._can_pull = has_known_step_size(self._optimizer)
        self.check(protector.settings)
        if not self._held(protector.parameters()):
            raise LayerkeepError(
                "The optimizer holds none of this model's parameters. Build it from the model that the "
                "Keeper was given, and not from a copy."
            )
        self._sizes, self._diagonal, self._paths = StepSizes(self._optimizer), DiagonalPull(), PathRecorder()
        self._distillation: Distillation | None = None
        self._parameters: Mapping[str, Tensor] = {}
        """The model's, during a step."""
        self._has_stepped = False
        """Since the last `settle`."""
        self._outside = OutsideChanges(protector)
        self._unprotected = UnprotectedSteps(protector, self._optimizer)
        self._unhook = hook_steps(self._optimizer, self, self._unprotected)
        try:
            protector.model_check.at_attach(protector.memory, is_trained=protector.training.steps > 0)
            self.follow_memory(trust_weights=False)
        except BaseException:
            self._unhook()
            raise
        self.is_attached = True

    def before_update(self, gradient_scale: Tensor | float) -> Tensor | None:
        """The task's gradients are ready, times `gradient_scale`. The result joins a closure's loss."""
        remedy = "Lower the batch size, or set distillation=0." if self._distillation else ""
        with self._protector.guarding("protecting a step", remedy):
            self._check_the_model()
            self._prepare_strength(gradient_scale)
            self._note_starting_point(gradient_scale)
            self._add_kl_gradient(gradient_scale)
            return self._add_penalty_gradient(gradient_scale)

    def after_update(self) -> None:
        """The optimizer has moved the weights."""
        protector = self._protector
        with protector.guarding("protecting a step"):
            self._count_step()
            parameters, self._parameters = self._parameters or protector.parameters(), {}
            if self._pull(parameters):
                strength_rule(protector).after_update(self._ranks)
            self._record_path()
            self._outside.watch(parameters)

    # Before the update

    def _check_the_model(self) -> None:
        """It may have been reloaded, grown, adapted or unfrozen since the last step."""
        self._outside.notice_before_step()
        has_kl_term = bool(self._distillation and self._protector.settings.distillation)
        self._parameters = self._protector.parameters_to_protect(has_kl_term)
        self._outside.notice_new_parameters(self._parameters)

    def _prepare_strength(self, gradient_scale: Tensor | float) -> None:
        def norm() -> float:
            return self._protector.agreed(float(gradient_norm(self._held().values()) / gradient_scale))

        strength_rule(self._protector).before_step(norm)

    def _note_starting_point(self, gradient_scale: Tensor | float) -> None:
        """What the later stages need, and the update will overwrite."""
        protector = self._protector
        self._sizes.before_step()
        if protector.memory.adapters and strength_rule(protector).is_searched:
            start_from_here(protector.memory.adapters, self._parameters, protector.training.pulls)
        if protector.settings.method.record_step:
            ascending = ascending_ids(self._optimizer)
            self._paths.begin(self._held(), gradient_scale, ascending, protector.training.paths)

    def _add_kl_gradient(self, gradient_scale: Tensor | float) -> None:
        if self._distillation is None:
            return
        protector, rule, held = self._protector, strength_rule(self._protector), self._held()
        exposed = set(protector.binding.exposed(protector.memory, self._parameters))
        by_layer, used = protector.parameter_weights(), protector.training.probes_used
        weights = {name: rule.kl_weight(name in exposed) * by_layer.get(name, 1.0) for name in held}
        gradients = self._distillation.gradients(
            held, weights, rule, used, protector.fewest_probes, gradient_scale
        )
        add_to_gradients(self._optimizer, gradients)

    def _add_penalty_gradient(self, gradient_scale: Tensor | float) -> Tensor | None:
        protector = self._protector
        if self._can_pull or not protector.memory.has_quadratic:
            return None
        held = [parameter for parameter in self._held().values() if parameter.requires_grad]
        with torch.enable_grad():
            penalty = protector.penalty(self._parameters, strength_rule(protector).value)
            gradients = torch.autograd.grad(gradient_scale * penalty, held, allow_unused=True)
        pairs = zip(held, gradients, strict=True)
        add_to_gradients(self._optimizer, ((value, found) for value, found in pairs if found is not None))
        return penalty.detach()

    # After the update

    def _count_step(self) -> None:
        protector = self._protector
        self._unprotected.count_step()
        protector.training.steps += 1
        self._has_stepped = True
        if self._distillation:
            protector.training.probes_used += self._distillation.finish_step()
        if self._can_pull and not has_known_step_size(self._optimizer):
            self._can_pull = False  # a subclass, whose first step has shown a state of its own
            self.check(protector.settings)

    def _pull(self, parameters: Mapping[str, Tensor]) -> bool:
        """Diagonal terms and adapters at every step, and blocks at every few. Says whether none waits."""
        protector, memory, rule = self._protector, self._protector.memory, strength_rule(self._protector)
        if not (self._can_pull and memory.has_quadratic):
            return True
        with pulling(protector, parameters, self._sizes.read(has_stepped=True), self._outside.unread) as step:
            waiting = memory.terms
            if not rule.is_searched:
                waiting = self._diagonal.pull(memory.terms, protector.term_weights, rule.value, step)
            is_due = wait_for_pull(waiting, step)
            adapters = AdapterPull(memory.adapters, protector.adapter_weights, step)
            return self._solve(step, adapters, is_due)

    def _solve(self, step: PullContext, adapters: AdapterPull, is_due: bool) -> bool:
        protector, rule = self._protector, strength_rule(self._protector)
        blocks = BlockPull(protector.memory.terms, protector.term_weights, step)

        def energy_at(strength: float) -> float:
            weights = {**step.weights, **adapters.solve(strength)}
            energies = energy_by_layer(protector.memory, weights, blocks.energies(strength))
            return protector.agreed(sum(energies.values()))

        strength = rule.value
        if rule.is_searched and (adapters or (is_due and step.state.rates)):
            strength, is_due = rule.search(energy_at), True
        adapters.apply(strength)
        if is_due:
            blocks.apply(strength)
        return is_due

    def _record_path(self) -> None:
        if record := self._protector.settings.method.record_step:
            self._paths.finish(record)

    # Between steps

    def check(self, settings: KeeperSettings) -> None:
        if settings.budget is not None and not self._can_pull:
            kind = type(self._optimizer)
            raise LayerkeepError(
                f"A budget needs torch.optim's SGD, Adam or AdamW, not {kind.__name__} of {kind.__module__}. "
                "Change the optimizer, or give a strength instead."
            )

    def follow_memory(self, trust_weights: bool) -> None:
        """Take up the terms and probes that the Keeper has now.

        With `trust_weights` a state was loaded, and the weights that belong to it may follow.
        """
        if trust_weights:
            self._outside.forget()
        self._protector.training.follow_names(self._protector.parameters())
        self._unprotected.start(trust_weights)
        self._stop_distillation()
        tasks = [(objective, probes.training) for objective, probes in self._protector.probes().values()]
        if tasks := [task for task in tasks if task[1]]:
            self._distillation = Distillation(tasks, self._ranks)

    def settle(self) -> None:
        """Apply the pull that is due, unless it belongs to weights that have been replaced since."""
        protector = self._protector
        has_stepped, self._has_stepped = self._has_stepped, False
        if not (self._can_pull and (has_stepped or protector.training.pulls.rates)):
            return
        with protector.guarding("completing the last update"):
            were_replaced, parameters = self._outside.notice_since_step(), protector.parameters()
            if protector.training.pulls.rates:
                sizes = self._sizes.read(has_stepped=False)
                with pulling(protector, parameters, sizes, self._outside.unread) as step:
                    self._solve(step, AdapterPull([], [], step), is_due=True)
            if not were_replaced:
                if has_stepped:
                    strength_rule(protector).settle()
                self._outside.watch(parameters)

    @contextmanager
    def settled(self) -> Iterator[None]:
        """As `settle`, but the pull is taken back if the block fails."""
        protector = self._protector
        self._unprotected.look()
        if not protector.training.pulls.rates:
            yield
            return
        self._outside.notice_since_step()
        training, parameters = copy.deepcopy(protector.training), protector.parameters()
        device = protector.binding.placement.device
        names = protector.memory.protected_names() if protector.settings.budget else training.pulls.rates
        weights = {name: local_part(parameters[name]).detach().to(device, copy=True) for name in names}
        try:
            self.settle()
            yield
        except BaseException:
            protector.training = training
            for name, before in weights.items():
                local_part(parameters[name]).detach().copy_(before)
            # Reading a sharded sentinel would need the other ranks, which may not have failed yet.
            self._outside.watch(parameters, with_sentinel=protector.ranks.size == 1)
            raise
        self._outside.watch(parameters)

    def detach(self, settle: bool = True) -> None:
        """Take the hooks off. Without `settle`, the weights and the state stay as a step has left them."""
        if not self.is_attached:
            return
        self.is_attached = False
        self._unhook()
        self._stop_distillation()
        self._diagonal, self._paths = DiagonalPull(), PathRecorder()  # frees their copies
        if settle:
            self.settle()
            training = self._protector.training
            # The next optimizer has other step sizes.
            training.pulls = PullState(training.pulls.steps_since_pull, training.pulls.rates)

    def finish(self) -> None:
        """As `detach`, after training that met no error."""
        if self.is_attached:
            self.detach()
            with self._protector.guarding("completing the last update"):
                self._unprotected.look()

    def detach_after(self, error: BaseException) -> None:
        """Other ranks may not have failed, so a sharded model's last update stays due."""
        ranks, self._has_stepped = self._protector.ranks, False  # the model may be unfit to run
        self.detach(settle=ranks.size == 1)
        if ranks.size > 1:
            ranks.pass_on(error)

    def _stop_distillation(self) -> None:
        if self._distillation:
            self._distillation.remove()
        self._distillation = None

    def _held(self, parameters: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        ids, parameters = held_ids(self._optimizer), parameters or self._parameters
        return {name: value for name, value in parameters.items() if id(value) in ids}
