"""`layerkeep.profile`: how fragile each layer of a model is."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.calling.batches import Batch, batch_size
from layerkeep.calling.independence import describe_influence, influence
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Forward, Objective
from layerkeep.calling.precision import full_precision
from layerkeep.calling.prediction import Loss
from layerkeep.calling.sampling import Sample, draw
from layerkeep.curvature.hessian.chunking import batches_of, probe_batch
from layerkeep.curvature.hessian.products import DEFAULT_MEMORY_GIB, Hessian, open_hessian
from layerkeep.curvature.hessian.sensitivity import (
    SolverSettings,
    block_norms,
    pairs_of,
    solve_layers,
    warn_if_unconverged,
)
from layerkeep.kinds import objective_of
from layerkeep.layers import Layer, LayerSpec, find_layers
from layerkeep.profiling.layer_profile import Profile
from layerkeep.profiling.proxies import mean_fishers, mean_traces
from layerkeep.system.checks import check_count, checked_number
from layerkeep.system.errors import LayerkeepError, unknown_choice, warn
from layerkeep.system.out_of_memory import explaining_memory
from layerkeep.system.wrappers import named_parameters

_DEFAULT_STEPS = {"lanczos": 100, "power": 15}
_COUPLINGS = ("adjacent", "all")
_ROWS_TO_CHOOSE_FROM = 16


def profile(
    model: nn.Module,
    data: Iterable[Batch],
    *,
    layers: LayerSpec = "block",
    samples: int | None = 128,
    batches: int = 1,
    seed: int = 0,
    forward: Forward | None = None,
    likelihood: str | None = None,
    loss: Loss | None = None,
    top: int | None = None,
    coupling: str | None = None,
    proxies: bool = False,
    method: str = "lanczos",
    tolerance: float = 0.01,
    max_steps: int | None = None,
    memory_gib: float = DEFAULT_MEMORY_GIB,
) -> Profile:
    """Measure s, the largest algebraic eigenvalue of each layer's diagonal block of the Hessian.

    The Hessian is that of the mean loss over the drawn samples, in eval mode. The model, its
    gradients and the random state are left as they were. Under torch.distributed every rank must
    call this; the ranks divide the samples and return the same profile.

    Args:
        model: Any module. Frozen parameters belong to no layer.
        data: An iterable of batches, each `(inputs, targets)` or a mapping with `labels`. It is read once.
        layers: `"module"`, `"block"`, `"stage"`, or `{name: [module or parameter name patterns]}`.
        samples: How many to draw for each calibration batch, uniformly; None for all.
        batches: The number of disjoint calibration batches. Several give the mean of s, and its spread.
            Data too small for them is divided evenly.
        seed: Fixes the draw and the solver's start.
        forward: `(model, batch) -> outputs`, for any other call, or to select a head.
        likelihood: What the outputs mean; inferred where that is unambiguous.
        loss: `(outputs, targets) -> one loss a sample`, in place of the likelihood's.
        top: Also return that many eigenvalues and eigenvectors of each layer.
        coupling: Also measure ρ, for `"adjacent"` layers or for `"all"` pairs.
        proxies: Also measure the trace over the width, and the mean diagonal Fisher.
        method: `"lanczos"`, or `"power"` for the paper's estimator.
        tolerance: The relative residual at which an eigenvalue counts as converged.
        max_steps: Products for one eigenvalue: at most 100 for Lanczos, exactly 15 for power iteration.
        memory_gib: The limit for recorded graphs. More samples than fit are taken in chunks.

    Examples:
        Under a squared error, the Hessian of a line is the second moment of its inputs: diag(2, 0.5) here.

        >>> import torch
        >>> line = torch.nn.Linear(2, 1, bias=False)
        >>> data = [(torch.tensor([[2.0, 0.0], [0.0, 1.0]]), torch.zeros(2, 1))]
        >>> round(profile(line, data, likelihood="gaussian").eigenvalues["linear"], 4)
        2.0
    """
    solver = _checked_solver(method, tolerance, max_steps)
    check_count("batches", batches)
    checked_number("memory_gib", memory_gib, positive=True)
    for name, count in (("samples", samples), ("top", top)):
        if count is not None:
            check_count(name, count)
    if coupling is not None and coupling not in _COUPLINGS:
        raise unknown_choice("coupling", coupling, _COUPLINGS)
    parameters = named_parameters(model)
    objective = objective_of(model, forward, likelihood, loss)
    parts = _calibration_batches(data, samples, batches, seed)

    results: list[_BatchResult] = []
    extras: dict[str, Any] = {}
    short_of_memory = partial(explaining_memory, "profiling", "Lower memory_gib, or the size of the inputs.")
    with short_of_memory(), measuring(model), full_precision(model, copy_frozen=False):
        found = survey_layers(objective, parts[0], layers)
        for part in parts:
            with open_hessian(objective, part, found, memory_gib) as hessian:
                if results:
                    results.append(_measure(hessian, seed, solver))
                    continue
                results.append(_measure(hessian, seed, solver, top or 1, keep_vectors=bool(top or coupling)))
                if top:
                    extras |= _eigenpairs(hessian, results[0])
                if coupling:
                    extras["coupling"] = _coupling(hessian, results[0], found, coupling, seed, solver)
                if proxies:
                    extras["mean_trace"], extras["mean_trace_error"] = mean_traces(hessian, seed)
                results[0].vectors.clear()
    if proxies:
        with short_of_memory(), measuring(model):
            extras["mean_fisher"] = mean_fishers(
                objective, parts[0], hessian.parameters, seed, loss is not None
            )

    names = [layer.name for layer in found]
    by_batch = tuple({name: result.spectra.get(name, [0.0])[0] for name in names} for result in results)
    unconverged = tuple(name for name in names if any(name in result.unconverged for result in results))
    warn_if_unconverged(unconverged)
    return Profile(
        eigenvalues={name: statistics.fmean(values[name] for values in by_batch) for name in names},
        residuals={name: max(result.residuals.get(name, 0.0) for result in results) for name in names},
        unconverged=unconverged,
        depths={layer.name: layer.depth for layer in found},
        sizes={layer.name: sum(parameters[name].numel() for name in layer.parameters) for layer in found},
        samples=parts[0].size,
        batches=by_batch,
        **extras,
    )


@dataclass
class _BatchResult:
    spectra: dict[str, list[float]] = field(default_factory=dict)
    vectors: dict[str, list[Tensor]] = field(default_factory=dict)
    residuals: dict[str, float] = field(default_factory=dict)
    unconverged: set[str] = field(default_factory=set)


def _checked_solver(method: str, tolerance: float, max_steps: int | None) -> SolverSettings:
    if method not in _DEFAULT_STEPS:
        raise unknown_choice("method", method, _DEFAULT_STEPS)
    steps = _DEFAULT_STEPS[method] if max_steps is None else max_steps
    check_count("max_steps", steps)
    checked_number("tolerance", tolerance, below=1, positive=True)
    return SolverSettings(method, tolerance, steps)


def _calibration_batches(data: Iterable[Batch], samples: int | None, batches: int, seed: int) -> list[Sample]:
    drawn = draw(data, None if samples is None else samples * batches, seed)
    size = drawn.size // batches
    if not size:
        raise LayerkeepError(f"{drawn.size} samples cannot fill {batches} batches. Ask for fewer batches.")
    return [drawn.part(index * size, (index + 1) * size) for index in range(batches)]


def _measure(
    hessian: Hessian, seed: int, solver: SolverSettings, top: int = 1, keep_vectors: bool = False
) -> _BatchResult:
    result = _BatchResult()
    for name, pairs in solve_layers(hessian, seed, solver, top):
        result.spectra[name] = [pair.value for pair in pairs]
        result.residuals[name] = max(pair.residual for pair in pairs)
        if keep_vectors:
            result.vectors[name] = [pair.vector for pair in pairs]
        if not all(pair.converged for pair in pairs):
            result.unconverged.add(name)
    return result


def _eigenpairs(hessian: Hessian, result: _BatchResult) -> dict[str, Any]:
    return {
        "spectra": {name: result.spectra.get(name, []) for name in hessian.parameters},
        "eigenvectors": {
            name: [hessian.by_parameter(name, vector.cpu()) for vector in result.vectors.get(name, [])]
            for name in hessian.parameters
        },
    }


def _coupling(
    hessian: Hessian,
    result: _BatchResult,
    layers: Sequence[Layer],
    which: str,
    seed: int,
    solver: SolverSettings,
) -> Mapping[tuple[str, str], float]:
    s = {name: values[0] for name, values in result.spectra.items() if values[0] > 0}
    pairs = pairs_of({layer.name: layer.depth for layer in layers if layer.name in s}, which)
    norms = block_norms(hessian, pairs, {name: result.vectors[name][0] for name in s}, seed, solver)
    return {(a, b): value / math.sqrt(s[a] * s[b]) for (a, b), value in norms.items()}


def survey_layers(objective: Objective, sample: Sample, layers: LayerSpec) -> list[Layer]:
    """Show the objective its targets, and find the layers: the same ones on every rank."""
    with sample.ranks.together():
        objective.survey(chunk.batch for chunk in sample)
        _warn_of_influence(objective, sample)
        probe, found = probe_batch(sample), None
        if probe is not None:
            with torch.no_grad():
                found = find_layers(objective.model, layers, lambda: objective.predict(probe))
    return next(theirs for theirs in sample.ranks.gather(found) if theirs is not None)


def _warn_of_influence(objective: Objective, sample: Sample) -> None:
    """Not an error, since a loss that compares the samples of a batch still has a Hessian."""
    batch = next(batches_of(sample, _ROWS_TO_CHOOSE_FROM), None)
    if batch is None or max(batch_size(batch), sample.largest_batch) < 2:
        return
    if share := influence(objective, batch):
        warn(describe_influence(objective, batch, share), stacklevel=4)
