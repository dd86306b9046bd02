"""What `layerkeep.profile` returns."""

import textwrap
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from layerkeep.curvature.hessian.sensitivity import effective_kappa
from layerkeep.profiling.advice import advise
from layerkeep.profiling.comparison import Comparison, condition_number
from layerkeep.system.text_table import finite_or_none, number, table

_LINE_WIDTH = 100


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Profile:
    """Each layer's curvature. Mappings are by layer, shallow to deep; None means not asked for."""

    eigenvalues: dict[str, float]
    """s: the largest algebraic eigenvalue of the layer's Hessian block, as a mean over the batches."""
    residuals: dict[str, float]
    """‖H v − s v‖ / |s|, the largest among the batches."""
    unconverged: tuple[str, ...]
    """The layers whose eigenvalue did not converge on some batch, and may be too low."""
    depths: dict[str, int]
    """1 for the shallowest layer. All heads share the last depth."""
    sizes: dict[str, int]
    """The number of parameters."""
    samples: int
    """In each batch."""
    batches: tuple[dict[str, float], ...]
    """s on each calibration batch. All that follows is measured on the first."""
    spectra: dict[str, list[float]] | None = None
    """The `top` largest eigenvalues."""
    eigenvectors: dict[str, list[dict[str, Tensor]]] | None = None
    """Their unit eigenvectors on the CPU, each as {parameter name: tensor of its shape}."""
    coupling: dict[tuple[str, str], float] | None = None
    """ρ = ‖H_ℓm‖₂ / √(s_ℓ s_m), by (shallower, deeper) layer."""
    mean_trace: dict[str, float] | None = None
    """The block's trace over its number of parameters, estimated."""
    mean_trace_error: dict[str, float] | None = None
    """The standard error of that estimate."""
    mean_fisher: dict[str, float] | None = None
    """The diagonal Fisher's mean over the layer's parameters."""

    @property
    def kappa(self) -> float:
        """max s / min s over the layers with s > 0; NaN if there is none."""
        return condition_number(self.eigenvalues)

    @property
    def excluded(self) -> tuple[str, ...]:
        """The layers left out of κ, such as idle heads."""
        return tuple(name for name, value in self.eigenvalues.items() if value <= 0)

    @property
    def kappa_eff(self) -> float | None:
        """κ / (1 + ρ (L − 1)), with the largest ρ measured and L the layers that count in κ."""
        if self.coupling is None:
            return None
        curved = len(self.eigenvalues) - len(self.excluded)
        return effective_kappa(self.kappa, max(self.coupling.values(), default=0.0), curved)

    @property
    def spread(self) -> dict[str, float] | None:
        """The standard deviation of s between the batches, over its mean."""
        if len(self.batches) < 2:
            return None
        return dict.fromkeys(self.eigenvalues, 0.0) | self._between_batches().spread

    @property
    def rank_stability(self) -> float | None:
        """The mean Spearman correlation between the batches' profiles."""
        return self._between_batches().rank_stability if len(self.batches) > 1 else None

    @property
    def advice(self) -> str:
        """Which schedule fits the profile, if any. The wording may change."""
        return advise(self.eigenvalues, self.depths, self.kappa_eff, self.rank_stability)

    def to_dict(self) -> dict[str, Any]:
        """All but the eigenvectors, ready for JSON."""
        coupling = [{"layers": list(pair), "rho": rho} for pair, rho in (self.coupling or {}).items()]
        return {
            "eigenvalues": self.eigenvalues,
            "kappa": finite_or_none(self.kappa),
            "residuals": self.residuals,
            "unconverged": list(self.unconverged),
            "excluded": list(self.excluded),
            "depths": self.depths,
            "sizes": self.sizes,
            "samples": self.samples,
            "batches": list(self.batches),
            "spread": self.spread,
            "rank_stability": finite_or_none(self.rank_stability),
            "spectra": self.spectra,
            "coupling": None if self.coupling is None else coupling,
            "kappa_eff": finite_or_none(self.kappa_eff),
            "mean_trace": self.mean_trace,
            "mean_trace_error": self.mean_trace_error,
            "mean_fisher": self.mean_fisher,
            "advice": self.advice,
        }

    def __repr__(self) -> str:
        columns = self._columns()
        rows = [[name, *(column.get(name, "") for column in columns.values())] for name in self.eigenvalues]
        notes = "\n".join(textwrap.fill(note, _LINE_WIDTH) for note in self._notes())
        advice = textwrap.fill(f"Advice: {self.advice}", _LINE_WIDTH)
        return f"{table(['layer', *columns], rows)}\n\n{notes}\n\n{advice}"

    def _between_batches(self) -> Comparison:
        return Comparison({str(index): found for index, found in enumerate(self.batches)})

    def _columns(self) -> dict[str, dict[str, str]]:
        columns = {
            "depth": {name: str(depth) for name, depth in self.depths.items()},
            "parameters": {name: f"{size:,}" for name, size in self.sizes.items()},
            "s": {name: number(value) for name, value in self.eigenvalues.items()},
            "spread": {name: f"±{value:.0%}" for name, value in (self.spread or {}).items()},
            "residual": {
                name: f"{value:.4f}" + ("!" if name in self.unconverged else "")
                for name, value in self.residuals.items()
            },
            "top eigenvalues": {
                name: ", ".join(map(number, top)) for name, top in (self.spectra or {}).items()
            },
            "trace/width": {
                name: f"{number(value)} ±{(self.mean_trace_error or {})[name]:.1g}"
                for name, value in (self.mean_trace or {}).items()
            },
            "mean Fisher": {name: number(value) for name, value in (self.mean_fisher or {}).items()},
            "ρ to next": {shallow: f"{rho:.2f}" for (shallow, _), rho in self._adjacent().items()},
        }
        return {title: cells for title, cells in columns.items() if cells}

    def _adjacent(self) -> dict[tuple[str, str], float]:
        coupling = self.coupling or {}
        nearest: dict[str, int] = {}
        for shallow, deep in coupling:
            if self.depths[deep] > self.depths[shallow]:
                nearest.setdefault(shallow, self.depths[deep])
        return {(a, b): rho for (a, b), rho in coupling.items() if nearest.get(a) == self.depths[b]}

    def _notes(self) -> list[str]:
        notes = []
        if len(self.excluded) < len(self.eigenvalues):
            dominant = max(self.eigenvalues, key=self.eigenvalues.__getitem__)
            notes.append(f"κ = {number(self.kappa)}. The most fragile layer is {dominant}.")
        if self.excluded:
            notes.append(f"Left out of κ, as s ≤ 0: {', '.join(self.excluded)}.")
        if self.unconverged:
            notes.append(f"Not converged (!): {', '.join(self.unconverged)}.")
        if self.rank_stability is None:
            notes.append(f"One batch of {self.samples} samples; more batches would show the sampling noise.")
        else:
            notes.append(
                f"Mean of {len(self.batches)} batches of {self.samples} samples; "
                f"rank stability {number(self.rank_stability)}."
            )
        if self.coupling and self.kappa_eff is not None:
            adjacent = self._adjacent()
            others = [rho for pair, rho in self.coupling.items() if pair not in adjacent]
            means = [
                f"{sum(values) / len(values):.2f} for {label} pairs"
                for label, values in (("adjacent", list(adjacent.values())), ("other", others))
                if values
            ]
            notes.append(
                f"Mean coupling ρ is {' and '.join(means)}; the largest, {max(self.coupling.values()):.2f}, "
                f"gives κ_eff = {number(self.kappa_eff)}."
            )
        return notes
