"""Checking that the anchors, put back into the model, would still give the model that was consolidated.

That holds while the frozen weights that the old tasks use stay as they were. Merging an adapter changes them.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from layerkeep.adapters.layers import base_of, is_readable
from layerkeep.adapters.names import is_copy, plain_name
from layerkeep.protection.binding import Binding
from layerkeep.protection.fingerprints import STEPS_BETWEEN_READS, Fingerprint
from layerkeep.protection.memory import Memory
from layerkeep.protection.terms import Term
from layerkeep.system.devices import is_host
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.on_demand import present
from layerkeep.system.sharding.shards import is_distributed
from layerkeep.system.user_text import quoted_listing

_UNRELATED = 0.1  # a weight's product with its anchor, over their summed squares; ½ if they are equal
_FEWEST_TO_COMPARE = 16


def frozen_fingerprints(
    parameters: Mapping[str, Tensor], frozen: Collection[str], used: Collection[str] | None, earlier: Memory
) -> dict[str, Fingerprint]:
    """Of the `frozen` parameters that this task or an earlier one uses. `used` is None without data."""
    if used is None:
        # What has a trainable parameter's shape may be its moving average, which is meant to change.
        shapes = {value.shape for value in parameters.values() if value.requires_grad}
        used = {name for name in frozen if parameters[name].shape not in shapes}
    return {
        plain_name(name): Fingerprint.of(parameters[name])
        for name in frozen
        if (name in used or plain_name(name) in earlier.fingerprints)
        and is_readable(parameters[name])
        and not is_copy(name)
    }


class ModelCheck:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._checked: tuple[Memory | None, list[int]] = None, []
        self._watched: list[tuple[str, Tensor]] = []
        self._calls = 0
        self.has_changed = False
        """Whether a frozen weight differed when they were last all read."""

    def look_again(self) -> None:
        """Have the next `in_turn` check everything."""
        self._checked = None, []

    def in_turn(self, memory: Memory, parameters: Mapping[str, Tensor]) -> None:
        """Cheap enough for every step: it reads one weight, and the others only if that has changed.

        On an accelerator, or where the weight would have to be gathered, most calls read none.
        """
        if not memory.fingerprints or torch.compiler.is_compiling():
            return
        if self._checked[0] is memory and self._checked[1] == list(map(id, parameters.values())):
            if not self._watched:
                return
            self._calls += 1
            first = self._watched[0][1]
            wait = 1 if is_host(first.device) and not is_distributed(first) else STEPS_BETWEEN_READS
            if self._calls % wait:
                return
            name, weight = self._watched[self._calls // wait % len(self._watched)]
            if not memory.fingerprints[name].differs_from(weight):
                return
        self.in_full(memory, may_refuse=True)
        self._checked = memory, list(map(id, parameters.values()))

    def in_full(self, memory: Memory, may_refuse: bool) -> None:
        self.look_again()
        if not (changed := self.changed_frozen_weights(memory)):
            return
        cause = f"{quoted_listing(changed)}: frozen, and changed since the last consolidation"
        if not (reset := self._reset_weights(memory, is_trained=False)):
            self._binding.warn_once(
                f"{cause}, as when an adapter is merged. The model no longer computes what was consolidated, "
                "and the penalty cannot see that. Load the consolidated weights, or consolidate again."
            )
            return
        message = (
            f"{cause}, while {quoted_listing(reset)} have been reset, as when an adapter is merged and "
            "replaced. Pulling them back would apply that adapter twice. Load the weights that belong to "
            "this state, or consolidate the old data with a new Keeper on the model as it is now."
        )
        if may_refuse:
            raise LayerkeepError(message)
        self._binding.warn_once(message)

    def at_attach(self, memory: Memory, is_trained: bool) -> None:
        """It only warns, since the right weights may yet be loaded before the first step."""
        if self.changed_frozen_weights(memory):
            self.in_full(memory, may_refuse=False)
        elif reset := self._reset_weights(memory, is_trained):
            self._binding.warn_once(
                f"{quoted_listing(reset)}: reset or replaced since the last consolidation, and training will "
                "pull them back to what they were. Load the consolidated weights first. To start a head "
                "afresh, add it under a new name."
            )

    def changed_frozen_weights(self, memory: Memory) -> list[str]:
        """Less those under LoRA terms, which follow a merge by themselves."""
        binding, fingerprints = self._binding, memory.fingerprints
        binding.adapters.look_again()
        parameters = binding.parameters(memory)
        followed = {
            id(getattr(base_of(layer), "weight", None)) for layer in binding.adapters.modules.values()
        }
        protected = {name for term in memory.terms for name in term.names}
        self._watched, changed = [], []
        for name, weight in parameters.items():
            key = plain_name(name)
            if key not in fingerprints or weight.requires_grad or name in protected or is_copy(name):
                continue
            if fingerprints[key].differs_from(weight):
                if id(weight) not in followed:
                    changed.append(name)
                    continue
                fingerprints[key] = Fingerprint.of(weight)
            self._watched.append((key, weight))
        self.has_changed = bool(changed)
        return changed

    @torch.no_grad()
    def _reset_weights(self, memory: Memory, is_trained: bool) -> list[str]:
        parameters = self._binding.parameters(memory)
        return [term.names[0] for term in memory.terms if _is_reset(term, parameters, is_trained)]


def _is_reset(term: Term, parameters: Mapping[str, Tensor], is_trained: bool) -> bool:
    """Whether a matrix is zero, or is unrelated to its anchor although no step has taken it there."""
    weight = parameters[term.names[0]]
    if weight.ndim < 2 or not weight.requires_grad:
        return False
    anchor = term.unpack(present(term.anchor))[0]
    now = present(term.parts(parameters)[0]).to(anchor)
    size, old_size = now.square().sum(), anchor.square().sum()
    if not old_size or not size:
        return bool(old_size)
    if is_trained or now.numel() < _FEWEST_TO_COMPARE or size > 4 * old_size:
        return False
    return bool((now * anchor).sum() < _UNRELATED * (size + old_size))
