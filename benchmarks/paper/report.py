"""Write the tables and the figure of docs/results/paper.md from the records. It trains nothing."""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import claims
import effects
import ledger
from effects import gain, kappa, mean, runs, text
from matplotlib.axes import Axes
from regimes import ALL_SCHEDULES, REGIMES, SCHEDULES, Regime

from layerkeep.apps.research.sweeps.points import Difference, holm
from layerkeep.reports.drawing import panels, style

DOCS = Path(__file__).resolve().parents[2] / "docs"
PENALTIES = {"l2": "L2", "fisher": "diagonal Fisher", "kronecker": "Kronecker"}
CLASSIFIERS = [name for name, regime in REGIMES.items() if not regime.is_language_model]
LANGUAGE_MODELS = [name for name in REGIMES if name not in CLASSIFIERS]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def digits(regime: Regime) -> int:
    return 2 if regime.is_language_model else 1


def score(regime: Regime, records: list[dict]) -> str:
    return f"{mean(records):.{digits(regime)}f}".replace("-", "−")


def regimes_table() -> str:
    def forgetting(regime: Regime) -> str:
        start, plain = runs(regime.name, "start"), runs(regime.name, "plain")
        if regime.is_language_model:
            return f"{mean(plain, 'drift'):.1f} nats"
        return f"{effects.lead(start, plain, 'old_accuracy').mean:.0f} points"

    def untuned(regime: Regime, method: str) -> list[dict]:
        return effects.runs_at(regime.name, method, "uniform", None)

    def minutes(regime: Regime) -> str:
        return f"{sum(effects.column(ledger.select(regime=regime.name), 'seconds')) / 60:.0f}"

    cells = {
        "κ": lambda regime: f"{kappa(regime.name):.0f}",
        "plain fine-tuning forgets": forgetting,
        "score of plain fine-tuning": lambda regime: score(regime, untuned(regime, "plain")),
        "score with a frozen backbone": lambda regime: score(regime, untuned(regime, "frozen")),
        "score of `Keeper(model)`, untuned": lambda regime: score(regime, untuned(regime, "kronecker")),
        "CPU minutes of all runs": minutes,
    }
    rows = ([name, *map(cell, REGIMES.values())] for name, cell in cells.items())
    return table(["", *(regime.title for regime in REGIMES.values())], rows)


def gains_table() -> str:
    """Bold survives Holm's adjustment over the whole table."""
    gains = {
        (name, method, schedule): gain(name, method, schedule)
        for name in REGIMES
        for method, schedules in SCHEDULES.items()
        for schedule in schedules[1:]
    }
    adjusted = dict(zip(gains, holm([found.p for found in gains.values()]), strict=True))

    def cell(regime: Regime, method: str, schedule: str) -> str:
        if (key := (regime.name, method, schedule)) not in gains:
            return ""
        written = text(gains[key], digits(regime))
        return f"**{written}**" if adjusted[key] is not None and adjusted[key] < 0.05 else written

    rows = (
        [regime.title, penalty, score(regime, runs(regime.name, method))]
        + [cell(regime, method, schedule) for schedule in ALL_SCHEDULES[1:]]
        for regime in REGIMES.values()
        for method, penalty in PENALTIES.items()
    )
    return table(["network", "penalty", *ALL_SCHEDULES], rows)


def pooled_table() -> str:
    def cell(method: str, schedule: str) -> str:
        return text(effects.pooled_gain(method, schedule)) if schedule in SCHEDULES[method] else ""

    schedules = ALL_SCHEDULES[1:]
    rows = ([penalty, *(cell(method, each) for each in schedules)] for method, penalty in PENALTIES.items())
    return table(["penalty", *schedules], rows)


def theorem_table() -> str:
    def row(name: str) -> list[str]:
        losses = (f"{statistics.fmean(each):.2f}" for each in effects.losses_at_equal_drift(name))
        drift, saved = mean(runs(name, "l2"), "drift"), text(effects.loss_saved(name), 2)
        return [REGIMES[name].title, f"{kappa(name):.0f}", f"{drift:.2f}", *losses, saved]

    header = ["network", "κ", "drift", "new loss, uniform", "new loss, λ ∝ s", "loss saved"]
    return table(header, map(row, sorted(REGIMES, key=kappa)))


def arms_table(*recipes: str) -> str:
    def row(recipe: str, name: str, arm: dict) -> list[str]:
        lead = "" if name == "α = 1" else text(effects.arm_lead(recipe, name, "α = 1"))
        return [f"`{recipe}`", name, f"{statistics.fmean(arm['scores']):.1f}", lead]

    rows = (row(recipe, *arm) for recipe in recipes for arm in effects.arms_of(recipe).items())
    return table(["recipe", "arm", "last accuracy", "against α = 1"], rows)


def tables() -> dict[str, str]:
    header = ["the paper says", "we measured", "verdict"]
    return {
        "pooled": pooled_table(),
        "regimes": regimes_table(),
        "gains": gains_table(),
        "theorem": theorem_table(),
        "pretrained claims": table(header, claims.on_pretrained_networks()),
        "small claims": table(header, claims.on_small_networks()),
        "slca and tuna": arms_table("slca", "tuna"),
        "slca and tuna claims": table(header, claims.on_slca_and_tuna()),
        "curvature claims": table(header, claims.on_curvature()),
    }


def filled(page: str) -> str:
    """Each table follows a line `<!-- table: NAME -->`."""
    made = tables()
    marked = r"(<!-- table: (.+) -->\n)(?:\n(?:\|.*\n)+)?"
    return re.sub(marked, lambda found: f"{found[1]}\n{made[found[2]]}", page)


def draw_interval(axes: Axes, place: float, found: Difference, **options: object) -> None:
    axes.errorbar(place, found.mean, found.mean - effects.ends(found)[0], capsize=3, ls="", **options)


def draw_gains(axes: Axes, names: list[str], with_mean: bool = False) -> None:
    groups = {
        f"{REGIMES[name].title}\nκ = {kappa(name):.0f}": [gain(name, each, "β = 1") for each in PENALTIES]
        for name in sorted(names, key=kappa)
    }
    if with_mean:
        groups["mean of the\npretrained"] = [effects.pooled_gain(each, "β = 1") for each in PENALTIES]
    for place, gains in enumerate(groups.values()):
        for index, (penalty, found) in enumerate(zip(PENALTIES.values(), gains, strict=True)):
            label = None if place else penalty
            draw_interval(axes, place + 0.22 * (index - 1), found, label=label, **style(index))
    axes.set_xticks(range(len(groups)), list(groups))
    axes.set_xlim(-0.5, len(groups) - 0.5)


def draw(path: Path) -> None:
    figure, (accuracy, language, theorem) = panels(3, width=11, height=3.8)
    accuracy.get_gridspec().set_width_ratios([5, 1.2, 3])
    draw_gains(accuracy, CLASSIFIERS, with_mean=True)
    draw_gains(language, LANGUAGE_MODELS)
    accuracy.set(title="Gain of λ ∝ s over uniform weights, both tuned", ylabel="points of mean accuracy")
    accuracy.legend(loc="lower left")
    language.set(ylabel="nats of new loss and drift")
    for name, regime in REGIMES.items():
        saved = effects.loss_saved(name)
        draw_interval(theorem, kappa(name), saved, **style(0))
        top = kappa(name), effects.ends(saved)[1]
        theorem.annotate(regime.title, top, (0, 4), textcoords="offset points", ha="center", fontsize=8)
    theorem.margins(x=0.15, y=0.08)
    theorem.set(title="L2 at equal drift", xlabel="κ", ylabel="new loss that λ ∝ s saves, in nats")
    for axes in (accuracy, language, theorem):
        axes.axhline(0, color="black", linewidth=0.8)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    page = DOCS / "results/paper.md"
    page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw(DOCS / "figures/layer-weights.png")
