"""Figures over a sweep's settings. All show test data, and a ring marks what validation data chose."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from layerkeep.apps.research.sweeps.comparison import Case, Fragility, Swing
from layerkeep.apps.research.sweeps.plan import is_number, short_name, value_text, varying_keys
from layerkeep.apps.research.sweeps.points import Point, best
from layerkeep.reports.drawing import legend, literal, panels, style

_MOST_LINES = 10
_MOST_TICKS = 9
_RING: dict[str, Any] = {"marker": "o", "markersize": 13, "fillstyle": "none", "color": "black", "ls": ""}
_CHOSEN = "chosen on validation data"


def curve_keys(case: Case, metric: str) -> list[str]:
    """The keys with two or more numbers that have results."""
    measured = [point for point in case.points if point.spread(metric)]
    keys = varying_keys(point.setting for point in measured)
    return [key for key in keys if len({point.values[key] for point in _having(measured, key)}) > 1]


def plot_curves(case: Case, key: str, metric: str) -> Figure:
    """The metric and forgetting over one key."""
    points = _having([point for point in case.points if point.spread(metric)], key)
    shown = [metric, "average_accuracy" if metric == "forgetting" else "forgetting"]
    shown = [name for name in shown if any(point.spread(name) for point in points)]
    figure, row = panels(len(shown), width=10.0)
    chosen = [arm.chosen for arm in case.arms if arm.chosen in points and len(arm.points) > 1]
    entries = {}
    for axes, name in zip(row, shown, strict=True):
        for index, (label, line) in enumerate(_lines(points, key, metric).items()):
            found = sorted((p.values[key], s.mean, s.std or 0) for p in line if (s := p.spread(name)))
            if found:
                places, means, stds = zip(*found, strict=True)
                percent, bars = [100 * mean for mean in means], [100 * std for std in stds]
                entries[label] = axes.errorbar(places, percent, bars, capsize=2, **style(index))[0]
        for point in filter(None, chosen):
            if spread := point.spread(name):
                (entries[_CHOSEN],) = axes.plot(point.values[key], 100 * spread.mean, **_RING)
        _scale(axes, sorted({point.values[key] for point in points}))
        axes.set(xlabel=literal(short_name(key)), ylabel=f"{name.replace('_', ' ')} (%)")
    legend(figure, entries)
    return figure


def has_trade_off(case: Case) -> bool:
    return sum(_trade_off(point) is not None for point in case.points) > 1


def plot_trade_off(case: Case) -> Figure:
    figure, (axes,) = panels(height=4.2)
    entries = {}
    for index, arm in enumerate(case.arms):
        if found := [place for point in arm.points if (place := _trade_off(point))]:
            entries[arm.name] = axes.plot(*zip(*found, strict=True), ls="", **style(index))[0]
    tuned = [arm.chosen for arm in case.arms if arm.chosen and len(arm.points) > 1]
    if chosen := [place for point in tuned if (place := _trade_off(point))]:
        entries[_CHOSEN] = axes.plot(*zip(*chosen, strict=True), **_RING)[0]
    axes.set(xlabel="forgetting (points)", ylabel="accuracy on tasks when new (%)")
    legend(figure, entries)
    return figure


def plot_swings(cases: Mapping[str, tuple[Fragility, Swing]]) -> Figure:
    figure, (axes,) = panels()
    entries = {}
    for index, (name, (found, swing)) in enumerate(cases.items()):
        height, bar = 100 * swing.gap.mean, 100 * (swing.gap.std or 0)
        entries[name] = axes.errorbar(found.kappa.mean, height, bar, ls="", **style(index))[0]
    axes.set(xscale="log", xlabel="κ", ylabel="forgetting swing (points)")
    legend(figure, entries)
    return figure


def _having(points: Sequence[Point], key: str) -> list[Point]:
    return [point for point in points if is_number(point.values.get(key))]


def _lines(points: Sequence[Point], key: str, metric: str) -> dict[str, list[Point]]:
    """A line for each value of the other keys. If those share few values of this one, the best at each."""
    others = [each for each in varying_keys(point.setting for point in points) if each != key]
    groups: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        groups[point.label(others)].append(point)
    long = [line for line in groups.values() if len({point.values[key] for point in line}) > 1]
    if 2 * len(long) > len(groups) and len(groups) <= _MOST_LINES:
        named = {_name(line, points) or label or "all": line for label, line in groups.items()}
        return named if len(named) == len(groups) else groups
    by_value: dict[float, list[Point]] = defaultdict(list)
    for point in points:
        by_value[point.values[key]].append(point)
    chosen = [best(rivals, metric) or rivals[0] for rivals in by_value.values()]
    return {"the other keys at their best on validation data": chosen}


def _name(line: Sequence[Point], points: Sequence[Point]) -> str | None:
    """Its arm's, if the line is just that arm."""
    arm = line[0].setting.arm
    return arm if list(line) == [point for point in points if point.setting.arm == arm] else None


def _scale(axes: Axes, values: Sequence[float]) -> None:
    positive = [value for value in values if value > 0]
    if positive and positive[-1] >= 8 * positive[0] and values[0] > 0:
        axes.set_xscale("log")
    elif positive and positive[-1] >= 8 * positive[0]:
        axes.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
    if len(values) <= _MOST_TICKS:
        axes.set_xticks(values, [value_text(value) for value in values])
        axes.set_xticks([], minor=True)
        if sum(len(value_text(value)) + 2 for value in values) > 36:
            axes.tick_params("x", labelrotation=45)


def _trade_off(point: Point) -> tuple[float, float] | None:
    forgetting, new = point.spread("forgetting"), point.spread("learning_accuracy")
    return (100 * forgetting.mean, 100 * new.mean) if forgetting and new else None
