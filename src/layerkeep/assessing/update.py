"""The difference between a base and its tuning, and one model in which any part of it can be tried."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from layerkeep.adapters import variants
from layerkeep.adapters.merging import as_wholes
from layerkeep.adapters.names import (
    is_adapter_part,
    is_copy,
    is_down_factor,
    is_original,
    plain_name,
)
from layerkeep.assessing import kinship
from layerkeep.calling.prediction import working_dtype
from layerkeep.kinds.classifier import class_names
from layerkeep.system.computed import assign, is_computed, make_real, same_values
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.model_copies import on_one_storage, sharing_copy, stop_sharing
from layerkeep.system.offloading import offload_again
from layerkeep.system.user_text import listing

Weights = Iterable[tuple[str, Tensor]]


class Update:
    """`model` is a copy of the tuned model that holds no weights of its own until others are loaded.

    `before` and `after` hold the tensors that differ, as the base and the tuned model have them. They are
    mostly those models' own storage, so nothing may write to them.
    """

    def __init__(self, base: nn.Module, tuned: nn.Module) -> None:
        tuned = kinship.checked_model("tuned", tuned)
        _check_adapters(tuned)
        self.base = base = kinship.checked_base(base, tuned)
        self.model = tuned = sharing_copy(tuned)
        if variants.is_peft(base):
            raise LayerkeepError(f"The base has an adapter of its own. {variants.USE_WHOLE}")
        _check_classes(base, tuned)
        kinship.require_same_quantised("both models", base, tuned)
        if moved := kinship.moved_under_adapter(base, tuned):
            raise LayerkeepError(
                f"The adapter sits on other weights than the base's, such as {moved}. {kinship.SAME_BASE} If "
                f"it is, the adapter's initialisation changed them, as PiSSA's does. {variants.USE_WHOLE}"
            )
        self.tensors = kinship.float_tensors(self.model)
        self.hold(name for name in self.tensors if is_adapter_part(name) or is_copy(name))
        self.before: dict[str, Tensor] = {}
        self.after: dict[str, Tensor] = {}
        self._trainable = [parameter.requires_grad for parameter in tuned.parameters()]

        self._compare(kinship.base_tensors(base, tuned))
        self._move_statistics_into_scales()
        self.load(self.after.items())

    def load(self, weights: Weights) -> None:
        for name, value in weights:
            tensor = self.tensors[name]
            # `measuring` restores buffers in place.
            assign(tensor, value if isinstance(tensor, nn.Parameter) else value.clone())

    def hold(self, names: Iterable[str]) -> None:
        """Bring these into memory, if they are offloaded or computed. Only then can they train."""
        make_real(self.model, [self.tensors[name] for name in names])
        self.tensors = kinship.float_tensors(self.model)

    def change(self, name: str) -> Tensor:
        dtype = working_dtype(self.after[name].dtype)
        return self.after[name].to(dtype) - self.before[name].to(dtype)

    def scaled(self, weights: Weights, share: float) -> Weights:
        """That share of the way from the base to `weights`."""
        for name, value in weights:
            before = self.before[name]
            yield name, value if is_down_factor(name) else before.lerp(value.to(before), share)

    def train_only(self, names: Iterable[str]) -> None:
        chosen = set(names)
        for name, tensor in self.tensors.items():
            if type(tensor) is nn.Parameter or is_computed(tensor):
                tensor.requires_grad_(name in chosen)

    def finished(self, weights: Weights, in_place: bool) -> nn.Module:
        """The model with `weights`. Only `in_place` does it share its others with the tuned model."""
        for name, value in weights:
            assign(self.tensors[name], value if is_computed(value) else value.clone())
        if not in_place:
            stop_sharing(self.model, keep=[self.tensors[name] for name in self.after])
        for parameter, is_trainable in zip(self.model.parameters(), self._trainable, strict=True):
            parameter.requires_grad_(is_trainable)
        offload_again(self.model)
        return self.model.eval()

    def _compare(self, earlier: Mapping[str, Tensor]) -> None:
        all_names = kinship.float_tensors(self.model, with_aliases=True)
        if extra := earlier.keys() - set(map(plain_name, all_names)):
            raise LayerkeepError(
                f"The models do not belong together: the tuned model lacks the base's {min(extra)}. "
                f"{kinship.SAME_BASE}"
            )
        tables = {id(part.weight) for part in self.model.modules() if isinstance(part, nn.Embedding)}
        matched = {}
        for name, tensor in self.tensors.items():
            after, before = tensor.data, earlier.get(plain_name(name))
            # PEFT runs its trained copy of a module in place of the original.
            if is_original(name) or variants.is_idle(self.model, name):
                continue
            if is_adapter_part(name):
                before = variants.without_effect(self.model, name, after)
            elif before is None or (before.shape != after.shape and not kinship.has_grown(before, after)):
                raise kinship.misfit("the tuned model", plain_name(name), before, after)
            else:
                matched[name] = before
                if before.shape != after.shape:
                    before = _grown(before.to(after), after, id(tensor) in tables)
                if same_values(before, after):
                    continue
                before = before.to(after)
            self.before[name], self.after[name] = before, after
        kinship.require_related("the tuned model", matched, self.tensors)

    def _move_statistics_into_scales(self) -> None:
        """BatchNorm gives the tuned model's outputs from the base's statistics, with another scale and shift.

        New statistics then are an update like any other, which can be taken back in part and trained.
        """
        for path, module in self.model.named_modules():
            names = [
                f"{path}.{part}".lstrip(".") for part in ("running_mean", "running_var", "weight", "bias")
            ]
            if not self.after.keys() & names[:2] or not self.tensors.keys() >= set(names):
                continue
            for name in names:
                self.before.setdefault(name, self.tensors[name].data)
            mean, variance, scale, shift = (self.tensors[name].data.cpu().double() for name in names)
            old_mean, old_variance = (self.before[name].cpu().double() for name in names[:2])
            slope = scale / (variance + module.eps).sqrt()
            folded = slope * (old_variance + module.eps).sqrt(), shift + slope * (old_mean - mean)
            for name, value in zip(names[2:], folded, strict=True):
                self.after[name] = value.to(self.before[name])
            for name in names[:2]:
                self.after.pop(name, None)
                self.load([(name, self.before.pop(name))])


def update_between(base: nn.Module, tuned: nn.Module, needs_whole: bool) -> Update:
    """LoRA on the base's own weights is measured as it is. Any other adapter is merged into a copy."""
    tuned = kinship.checked_model("tuned", tuned)
    if kinship.checked_model("base", base) is tuned:
        raise LayerkeepError(
            "The base and the tuned model are one object, so no drift could show. Training works in place: "
            "load the base again."
        )
    base = kinship.checked_base(base, tuned)
    if not variants.is_peft(tuned) and on_one_storage(base, tuned):
        raise LayerkeepError(
            "The base and the tuned model share all their weights, so no drift could show. Merging an "
            "adapter works in place: load the base again."
        )
    is_plain_lora = variants.adds_products(tuned) and not variants.is_peft(base)
    if is_plain_lora and not needs_whole and not kinship.moved_under_adapter(base, sharing_copy(tuned)):
        return Update(base, tuned)
    update = Update(*as_wholes({"the base": base, "the tuned model": tuned}))
    if needs_whole:
        update.hold(update.tensors)
    return update


def _grown(before: Tensor, after: Tensor, is_table: bool) -> Tensor:
    """The base with the tuned model's new rows, set so that the old inputs hardly feel them.

    No old input looks up a new token. A new class starts as the mean of the old ones, so it is never likely.
    """
    added = after[len(before) :]
    return torch.cat([before, added if is_table else before.mean(0, keepdim=True).expand_as(added)])


def _check_adapters(tuned: nn.Module) -> None:
    if obstacle := variants.obstacle(tuned):
        raise LayerkeepError(f"{obstacle} {variants.USE_WHOLE}")
    if variants.is_merged(tuned):
        raise LayerkeepError(variants.UNMERGE)


def _check_classes(base: nn.Module, tuned: nn.Module) -> None:
    old, new = class_names(base), class_names(tuned)
    if old and new and new[: len(old)] != old:
        raise LayerkeepError(
            f"The base's classes are {listing(old)}, and the tuned model's are {listing(new)}. Drift needs "
            "the base's classes, in their order, with any new ones after them."
        )
