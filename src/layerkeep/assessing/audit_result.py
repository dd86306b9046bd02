"""What an audit found, as figures and as text."""

from dataclasses import asdict, dataclass
from typing import Any

from layerkeep.assessing import audit_text
from layerkeep.assessing.abilities import verdict
from layerkeep.assessing.abilities.shares import Ability, Example, Source
from layerkeep.system.checks import checked_number
from layerkeep.system.drift_scale import drift_in_words
from layerkeep.system.text_table import number

_ENOUGH_NEIGHBOURS = 0.9


@dataclass(frozen=True)
class Change:
    """An old input on which the prediction changed much."""

    index: int
    """Its place in the data."""
    input: str
    """For a language model, the text up to the token that changed most."""
    drift: float
    before: str
    after: str


@dataclass(frozen=True, repr=False, kw_only=True)
class Audit:
    """What an update cost on the old inputs. Printing it gives a summary."""

    abilities: dict[str, Ability]
    """A language model's by ability, and a classifier's by class."""
    totals: dict[Source, Ability]
    """The same over all abilities of each source, without checks of one that clearly improved."""
    examples: list[Example]
    """Whole answers, old beside new. Those that were lost go first."""
    tasks: dict[str, dict[str, dict[str, float | None]]]
    """By task and metric, the figure of lm-evaluation-harness "before" and "after"."""
    drift: float
    """The mean KL divergence from the base's predictions to the tuned model's, in nats a sample or token."""
    likelihood: str
    """Under which the outputs were read. With "cosine" the drift is 1 - cosine."""
    interval: tuple[float, float] | None
    """Its 95% confidence interval over the samples; None for a single one."""
    samples: int
    self_generated: bool
    """Whether the inputs only stand in for old ones, as text does that the base wrote itself."""
    layers: dict[str, float]
    """`drift`, shared among the layers in proportion to `alone`."""
    alone: dict[str, float]
    """The measured drift of the base with only that layer's update."""
    moved: dict[str, float]
    """‖Δ_ℓ‖. For an adapter it is that of the merged weights."""
    eigenvalues: dict[str, float] | None
    """The base's top Hessian eigenvalue in each layer's changed weights, if that was asked for."""
    changes: list[Change]
    """The inputs with the most drift, each with the likeliest prediction `before` and `after`."""
    accuracy: tuple[float, float] | None
    """Before and after, for a classifier on data with labels."""
    perplexity: tuple[float, float] | None
    """Before and after, for a language model on text that it did not write itself."""
    neighbours: float | None
    """For an embedder: the share of an input's nearest old vectors, up to 10, that its new vector finds."""

    @property
    def fragility(self) -> dict[str, float | None]:
        """2 · `alone` / `moved`²: each layer's curvature along its own update. None if it did not move."""
        return {name: 2 * self.alone[name] / norm**2 if norm else None for name, norm in self.moved.items()}

    @property
    def verdict(self) -> list[str]:
        """The findings, as sentences."""
        lines = verdict.sentences(self.abilities, self.totals)
        if not lines and self.likelihood == "causal-lm":
            lines.append("No answers were checked, so only the drift tells what was lost.")
        inputs = ("self-generated passage" if self.self_generated else "sample") + "s" * (self.samples != 1)
        spread = (
            f", with a 95% interval of {' to '.join(map(number, self.interval))}" if self.interval else ""
        )
        lines.append(drift_in_words(self.drift, self.likelihood))
        lines.append(f"It was measured on {self.samples:,} {inputs}{spread}.")
        if self.neighbours is not None:
            advice = (
                "An index can stay." if self.neighbours >= _ENOUGH_NEIGHBOURS else "Build any index again."
            )
            lines.append(f"New queries find {self.neighbours:.0%} of their nearest old vectors. {advice}")
        if self.accuracy and not any(
            (each.before, each.after) == self.accuracy for each in self.totals.values()
        ):
            lines.append("The accuracy went from {:.1%} to {:.1%}.".format(*self.accuracy))
        if self.perplexity:
            lines.append("The perplexity went from {} to {}.".format(*map(number, self.perplexity)))
        if any(self.layers.values()):
            worst = max(self.layers, key=self.layers.__getitem__)
            lines.append(
                f"{worst} has the largest share of the drift, {self.layers[worst] / self.drift:.0%}."
            )
        return lines

    def losses_over(self, share: float) -> list[str]:
        """As `--max-lost` judges: empty if no more than that share of the right answers is lost."""
        return verdict.over_limit(self.abilities, self.totals, checked_number("share", share, below=1))

    def to_dict(self) -> dict[str, Any]:
        """As `layerkeep audit --json` prints it."""
        document: dict[str, Any] = {"verdict": self.verdict} | asdict(self) | {"fragility": self.fragility}
        for key in ("accuracy", "perplexity"):
            document[key] = document[key] and dict(zip(("before", "after"), document[key], strict=True))
        for key in ("abilities", "totals"):
            for name, each in getattr(self, key).items():
                document[key][name] |= {"interval": list(each.interval), "is_lost": each.is_lost}
        return document | {"interval": self.interval and list(self.interval)}

    def __repr__(self) -> str:
        return audit_text.as_text(self)
