"""`layerkeep.analyze_update`: a real update's forgetting against its quadratic models."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.calling.batches import Batch
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Forward, Objective
from layerkeep.calling.precision import full_precision
from layerkeep.calling.prediction import Loss, working_dtype
from layerkeep.calling.sampling import Sample, draw
from layerkeep.curvature.hessian.eigensolvers import norm
from layerkeep.curvature.hessian.products import DEFAULT_MEMORY_GIB, Hessian, open_hessian
from layerkeep.curvature.hessian.sensitivity import (
    SolverSettings,
    block_norms,
    pairs_of,
    solve_layers,
    warn_if_unconverged,
)
from layerkeep.kinds import objective_of
from layerkeep.layers import LayerSpec
from layerkeep.profiling.profiler import survey_layers
from layerkeep.system.checks import checked_number
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.text_table import finite_or_none, number, table
from layerkeep.system.wrappers import named_modules, named_parameters

_TRUSTED_ERROR = 0.25


@dataclass(frozen=True, repr=False, kw_only=True)
class UpdateAnalysis:
    """The change of the mean loss under an update Δ, and the paper's models of it."""

    measured: float
    """L(θ + Δ) − L(θ): the forgetting that the trainable parameters cause."""
    whole: float | None = None
    """The updated model's own forgetting, if buffers or frozen parameters changed too."""
    linear: float
    """gᵀΔ, which the paper drops by assuming that θ is a minimum."""
    quadratic: float
    """½ Δᵀ H Δ"""
    layer_terms: dict[str, float]
    """½ Δ_ℓᵀ H_ℓℓ Δ_ℓ"""
    norms: dict[str, float]
    """‖Δ_ℓ‖"""
    eigenvalues: dict[str, float]
    """s_ℓ, before the update."""
    coupled_bound: float | None
    """`bound` + Σ over pairs of ‖H_ℓm‖₂ ‖Δ_ℓ‖ ‖Δ_m‖, which is at least `quadratic`."""
    scaled: dict[float, float]
    """{t: L(θ + tΔ) − L(θ)}"""

    @property
    def block_diagonal(self) -> float:
        """The sum of `layer_terms`: the quadratic without its cross-layer terms."""
        return sum(self.layer_terms.values())

    @property
    def block_diagonal_share(self) -> float:
        """`block_diagonal` over `quadratic`; NaN if that is 0."""
        return self.block_diagonal / self.quadratic if self.quadratic else float("nan")

    @property
    def bound(self) -> float:
        """½ Σ s_ℓ ‖Δ_ℓ‖², which is at least `block_diagonal`."""
        return sum(self.eigenvalues[name] * norm**2 for name, norm in self.norms.items()) / 2

    @property
    def trust_region(self) -> float:
        """The largest scale t up to which t · `linear` + t² · `quadratic` is right within 25%; else 0.

        The error is relative to the sum of the two terms' sizes, as they may cancel.
        """
        trusted = 0.0
        for scale, measured in sorted(self.scaled.items()):
            size = abs(scale * self.linear) + abs(scale**2 * self.quadratic)
            if abs(measured - self._predicted(scale)) > _TRUSTED_ERROR * size:
                break
            trusted = scale
        return trusted

    def to_dict(self) -> dict[str, Any]:
        """All figures, ready for JSON."""
        return {
            "measured": finite_or_none(self.measured),
            "whole": self.whole and finite_or_none(self.whole),
            "linear": self.linear,
            "quadratic": self.quadratic,
            "block_diagonal": self.block_diagonal,
            "block_diagonal_share": finite_or_none(self.block_diagonal_share),
            "bound": self.bound,
            "coupled_bound": self.coupled_bound,
            "layer_terms": self.layer_terms,
            "norms": self.norms,
            "eigenvalues": self.eigenvalues,
            "scaled": [
                {"scale": scale, "measured": finite_or_none(measured), "predicted": self._predicted(scale)}
                for scale, measured in self.scaled.items()
            ],
            "trust_region": self.trust_region,
        }

    def __repr__(self) -> str:
        layers = [
            [name, *map(number, (self.norms[name], s, self.layer_terms[name], s * self.norms[name] ** 2 / 2))]
            for name, s in self.eigenvalues.items()
        ]
        totals = {
            "measured forgetting": self.measured if self.whole is None else self.whole,
            "of that, from Δ alone": None if self.whole is None else self.measured,
            "linear term": self.linear,
            "full quadratic": self.quadratic,
            "block-diagonal quadratic": self.block_diagonal,
            "block-diagonal share": self.block_diagonal_share,
            "bound ½ Σ s‖Δ‖²": self.bound,
            "bound with coupling": self.coupled_bound,
        }
        scales = [
            [f"{scale:g}", *map(number, (measured, scale**2 * self.quadratic, self._predicted(scale)))]
            for scale, measured in self.scaled.items()
        ]
        reach = (
            f"up to scale {self.trust_region:g}" if self.trust_region else "not even at the smallest scale"
        )
        return "\n\n".join(
            [
                table(["layer", "‖Δ‖", "s", "½ ΔᵀHΔ", "½ s‖Δ‖²"], layers),
                table(["whole update", ""], [[k, number(v)] for k, v in totals.items() if v is not None]),
                table(["scale of Δ", "measured", "quadratic", "linear + quadratic"], scales),
                f"The second-order model holds within {_TRUSTED_ERROR:.0%} {reach}.",
            ]
        )

    def _predicted(self, scale: float) -> float:
        return scale * self.linear + scale**2 * self.quadratic


def analyze_update(
    model: nn.Module,
    updated: nn.Module | Mapping[str, Tensor],
    data: Iterable[Batch],
    *,
    layers: LayerSpec = "block",
    samples: int | None = 128,
    seed: int = 0,
    forward: Forward | None = None,
    likelihood: str | None = None,
    loss: Loss | None = None,
    coupling: bool = True,
    scales: Sequence[float] = (0.03, 0.1, 0.3, 1.0, 2.0),
    memory_gib: float = DEFAULT_MEMORY_GIB,
) -> UpdateAnalysis:
    """Explain what moving `model`'s trainable parameters to those of `updated` does to the loss on `data`.

    Args:
        model: The model before the update, where the Hessian is taken. It is left as it was.
        updated: The model after it, or its state dict. Parameters that `model` lacks are ignored.
        data: The old task's data.
        coupling: Also bound the cross-layer terms. That solves every pair of layers, and takes longest.
        scales: The multiples of the update at which the loss is measured.

    The other arguments are those of `profile`.

    Examples:
        A line fits its two samples exactly, and then one of its weights moves by 1. The loss is quadratic,
        so the quadratic model explains all of the forgetting.

        >>> import torch
        >>> line = torch.nn.Linear(2, 1, bias=False)
        >>> line.weight.data = torch.zeros(1, 2)
        >>> data = [(torch.tensor([[2.0, 0.0], [0.0, 1.0]]), torch.zeros(2, 1))]
        >>> moved = {"weight": torch.tensor([[1.0, 0.0]])}
        >>> analysis = analyze_update(line, moved, data, likelihood="gaussian")
        >>> round(analysis.measured, 4), round(analysis.quadratic, 4)
        (1.0, 1.0)
    """
    checked_number("memory_gib", memory_gib, positive=True)
    for scale in scales:
        checked_number("Each of scales", scale, positive=True)
    change, others = _difference(model, updated)
    objective = objective_of(model, forward, likelihood, loss)
    sample = draw(data, samples, seed)
    with measuring(model), full_precision(model, copy_frozen=False):
        found = survey_layers(objective, sample, layers)
        with open_hessian(objective, sample, found, memory_gib) as hessian:
            delta = {name: _flatten(change, own) for name, own in hessian.parameters.items()}
            norms = {name: norm(vector) for name, vector in delta.items()}
            moved = {name: delta[name] for name in hessian.reached if norms[name]}
            solved = {name: pairs[0] for name, pairs in solve_layers(hessian, seed)}
            warn_if_unconverged([name for name, solution in solved.items() if not solution.converged])
            eigenvalues = {name: solved[name].value if name in solved else 0.0 for name in delta}
            coupled_bound = None
            if coupling:
                pairs = pairs_of(dict.fromkeys(moved, 0), "all")
                blocks = block_norms(
                    hessian, pairs, {n: solved[n].vector for n in moved}, seed, SolverSettings()
                )
                coupled_bound = sum(eigenvalues[name] * norms[name] ** 2 for name in moved) / 2
                coupled_bound += sum(size * norms[a] * norms[b] for (a, b), size in blocks.items())
            quadratic = _quadratic(hessian, moved)
            terms = {n: _quadratic(hessian, {n: moved[n]}) if n in moved else 0.0 for n in delta}
            hessian.release()
            linear = sum(part.dot(delta[name]).item() for name, part in hessian.gradient().items())
            # The same operators give both losses, so that their rounding cancels.
            before = hessian.mean_loss()
            scaled = {t: _loss_at(hessian, change, t) - before for t in sorted({*map(float, scales), 1.0})}
    return UpdateAnalysis(
        measured=scaled[1.0],
        whole=_whole_rise(objective, sample, change, others) if others else None,
        linear=linear,
        quadratic=quadratic,
        layer_terms=terms,
        norms=norms,
        eigenvalues=eigenvalues,
        coupled_bound=coupled_bound,
        scaled=scaled,
    )


def _difference(
    model: nn.Module, updated: nn.Module | Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Δ, and the new values of the buffers and frozen parameters that changed."""
    if not isinstance(updated, nn.Module | Mapping):
        raise LayerkeepError(f"updated must be a module or a state dict, not {type(updated).__name__}.")
    after = _state(updated) if isinstance(updated, nn.Module) else updated
    change, others = {}, {}
    for name, before in _state(model).items():
        other = after.get(name)
        fits = isinstance(other, Tensor) and other.shape == before.shape
        if not before.requires_grad:
            if (
                other is not None
                and fits
                and before.is_floating_point()
                and not other.to(before).equal(before)
            ):
                others[name] = other.detach().to(before, copy=True)
        elif other is None or not fits:
            raise LayerkeepError(
                f"The updated model has no parameter {name!r} of shape {tuple(before.shape)}. "
                "Give the same architecture, or freeze that parameter in the model."
            )
        elif not other.isfinite().all():
            raise LayerkeepError(f"The updated {name!r} is NaN or infinite. Give an earlier checkpoint.")
        else:
            dtype = working_dtype(before.dtype)
            change[name] = other.detach().to(before.device, dtype) - before.detach().to(dtype)
    if change and not any(difference.any() for difference in change.values()):
        raise LayerkeepError(
            "The updated parameters equal the model's. Keep copy.deepcopy(model) from before training, "
            "and pass that as the model."
        )
    return change, others


def _whole_rise(
    objective: Objective, sample: Sample, change: Mapping[str, Tensor], others: Mapping[str, Tensor]
) -> float:
    def mean_loss() -> float:
        with measuring(objective.model), sample.ranks.together(), torch.no_grad():
            predictions = (objective.predict(chunk.batch) for chunk in sample)
            parts = [(each.losses().sum().item(), each.units) for each in predictions]
        return sample.ranks.total(sum(loss for loss, _ in parts)) / sample.ranks.total(
            sum(n for _, n in parts)
        )

    state, before = _state(objective.model), mean_loss()
    moved = {name: (state[name].data + delta).to(state[name]) for name, delta in change.items()}
    with _holding(state, {**others, **moved}):
        return mean_loss() - before


@contextmanager
def _holding(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> Iterator[None]:
    """Swapping the storage, unlike adding and subtracting, gives back the very same weights."""
    with ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, tensors[name], "data", tensors[name].data)
            tensors[name].data = value
        yield


def _state(model: nn.Module) -> dict[str, Tensor]:
    buffers = {
        name: buffer
        for path, module in named_modules(model).items()
        for name, buffer in module.named_buffers(path, recurse=False)
    }
    return {**named_parameters(model), **buffers}


def _flatten(change: Mapping[str, Tensor], names: Iterable[str]) -> Tensor:
    parts = [change[name].reshape(-1) for name in names]
    return torch.cat([part.to(parts[0].device) for part in parts])


def _quadratic(hessian: Hessian, delta: Mapping[str, Tensor]) -> float:
    if not delta:
        return 0.0
    rows = hessian.product(delta, list(delta))
    return sum(row.dot(vector).item() for row, vector in zip(rows, delta.values(), strict=True)) / 2


def _loss_at(hessian: Hessian, change: Mapping[str, Tensor], scale: float) -> float:
    parameters = {name: p for own in hessian.parameters.values() for name, p in own.items()}
    moved = {name: parameter.data.add(change[name], alpha=scale) for name, parameter in parameters.items()}
    try:
        with _holding(parameters, moved):
            return hessian.mean_loss()
    except LayerkeepError:
        return math.inf  # the samples passed at θ, so it is the outputs that overflowed
