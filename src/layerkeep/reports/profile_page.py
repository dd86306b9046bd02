"""The report of a layer profile, its parts in those of runs and sweeps, and its figures.

The figures need no display: call `savefig` on them.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from pydantic import ValidationError

from layerkeep.apps.research.runs.results import Profiles, first_trained
from layerkeep.profiling.folder import ProfileFolder, StoredProfile
from layerkeep.profiling.layer_profile import Profile
from layerkeep.reports.drawing import legend, literal, name_ticks, panels, style, write_cells
from layerkeep.reports.page import Chapter, Column, Page, Picture, Table
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.text_table import number

_MOST_LAYERS_WITH_NUMBERS = 18


def profile_page(folder: Path) -> Page:
    profile = ProfileFolder(folder).profile()
    dominant = max(profile.eigenvalues, key=profile.eigenvalues.__getitem__)
    verdict = [f"κ is {number(profile.kappa)}, and {dominant} is the most fragile layer.", profile.advice]
    warnings = [f"The eigenvalue of {name} did not converge." for name in profile.unconverged]
    chapters = [Chapter("", list(_parts(profile, "", folded=False)))]
    return Page("profile", folder.resolve().name, verdict, warnings, chapters)


def profiles_over_tasks(documents: Profiles, note: str = "") -> Iterator[Table | Picture]:
    """The first profile of a trained model in full, and all of them side by side."""
    try:
        profiles = {
            learned: StoredProfile.model_validate(each).profile() for learned, each in documents.items()
        }
    except ValidationError as error:
        raise LayerkeepError("A stored layer profile is damaged. Restore the folder from a copy.") from error
    names = {learned: f"after task {learned}" if learned else "before training" for learned in profiles}
    first = first_trained(documents)
    yield from _parts(profiles[first], f"Measured {names[first]}. {note} ", folded=True)
    if len(profiles) > 1:
        named = {names[learned]: profile for learned, profile in profiles.items()}
        yield Picture("Profiles over the tasks", partial(plot_profiles, named), note)


def _parts(profile: Profile, opening: str, folded: bool) -> Iterator[Table | Picture]:
    note = (
        f"{opening}s is the top eigenvalue of a layer's Hessian block, over {len(profile.batches)} × "
        f"{profile.samples} samples. The higher it is, the more fragile the layer."
    )
    yield Picture("Layer profile", partial(plot_profile, profile), note)
    if profile.coupling:
        yield Picture("Coupling", partial(plot_coupling, profile))
    by_layer: dict[Column, Mapping[str, float] | None] = {
        Column("depth", "count"): profile.depths,
        Column("weights", "count"): profile.sizes,
        Column("s", "number"): profile.eigenvalues,
        Column("spread (%)", "percent"): profile.spread,
        Column("trace / width", "number"): profile.mean_trace,
        Column("mean Fisher", "number"): profile.mean_fisher,
    }
    rows = [[name, *((each or {}).get(name) for each in by_layer.values())] for name in profile.eigenvalues]
    yield Table("Layers", [Column("layer"), *by_layer], rows, folded=folded).without_empty_columns()


def plot_profile(profile: Profile) -> Figure:
    """s by layer on a log scale, with the range over the batches and any proxies."""
    names = list(profile.eigenvalues)
    places = np.arange(len(names))
    figure = Figure(figsize=(min(30.0, max(6.0, 2.5 + 0.35 * len(names))), 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(places, _positive(profile.eigenvalues), "o-", label="top eigenvalue s")
    if len(profile.batches) > 1:
        by_batch = np.array([_positive(found) for found in profile.batches])
        label = f"range over {len(by_batch)} batches"
        axes.fill_between(places, np.fmin.reduce(by_batch), np.fmax.reduce(by_batch), alpha=0.25, label=label)
    for label, values, line in (
        ("trace / width", profile.mean_trace, "s--"),
        ("mean diagonal Fisher", profile.mean_fisher, "^:"),
    ):
        if values:
            axes.plot(places, _positive(values), line, label=label)
    if len(profile.excluded) < len(names):
        axes.set_yscale("log")
    labels = [
        name + " (s ≤ 0)" * (name in profile.excluded) + " (not converged)" * (name in profile.unconverged)
        for name in names
    ]
    name_ticks(axes, labels)
    axes.set(ylabel="curvature", title=f"Layer profile, κ = {number(profile.kappa)}")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def plot_profiles(profiles: Mapping[str, Profile]) -> Figure:
    """Several profiles of one model, layer by layer. Each task's own head takes the last place."""
    figure, (axes,) = panels(height=4.5)
    entries = {
        f"{name}: κ = {number(profile.kappa)}": axes.plot(_positive(profile.eigenvalues), **style(index))[0]
        for index, (name, profile) in enumerate(profiles.items())
    }
    longest = max((list(profile.eigenvalues) for profile in profiles.values()), key=len)
    name_ticks(axes, ["head" if name.startswith("heads") else name for name in longest])
    axes.set(yscale="log", ylabel="top eigenvalue s")
    legend(figure, entries)
    return figure


def plot_coupling(profile: Profile) -> Figure:
    """A heat map of ρ. Pairs that were not measured are blank."""
    if not profile.coupling or profile.kappa_eff is None:
        raise LayerkeepError('The profile holds no coupling. Measure two or more layers with coupling="all".')
    names = [name for name in profile.eigenvalues if any(name in pair for pair in profile.coupling)]
    matrix = np.full((len(names), len(names)), np.nan)
    for (one, other), rho in profile.coupling.items():
        matrix[names.index(one), names.index(other)] = matrix[names.index(other), names.index(one)] = rho
    side = min(24.0, max(5.0, 3 + 0.35 * len(names)))
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    highest = max(1.0, *profile.coupling.values())
    figure.colorbar(axes.imshow(matrix, vmin=0, vmax=highest), label="ρ", shrink=0.8)
    if len(names) <= _MOST_LAYERS_WITH_NUMBERS:
        write_cells(axes, matrix, ".2f", bright=0.6 * highest)
    name_ticks(axes, names)
    axes.set_yticks(range(len(names)), map(literal, names))
    axes.set_title(f"Coupling between layers, κ_eff = {number(profile.kappa_eff)}")
    return figure


def _positive(values: dict[str, float]) -> list[float]:
    """A log scale has no place for the rest."""
    return [value if value > 0 else np.nan for value in values.values()]
