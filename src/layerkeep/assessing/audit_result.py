"""What an audit found, as figures and as text."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from layerkeep.system.text_table import number, table
from layerkeep.system.user_text import printable

_SHOWN_CHARACTERS = 48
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
        inputs = ("self-generated passage" if self.self_generated else "sample") + "s" * (self.samples != 1)
        spread = f" (95% interval: {' to '.join(map(number, self.interval))})" if self.interval else ""
        lines = [f"The drift is {number(self.drift)} nats{spread}, on {self.samples} {inputs}."]
        lines.append(f"The likelihood is {self.likelihood}.")
        if self.neighbours is not None:
            advice = (
                "An index can stay." if self.neighbours >= _ENOUGH_NEIGHBOURS else "Build any index again."
            )
            lines.append(f"New queries find {self.neighbours:.0%} of their nearest old vectors. {advice}")
        if self.accuracy:
            lines.append("The accuracy went from {:.1%} to {:.1%}.".format(*self.accuracy))
        if self.perplexity:
            lines.append("The perplexity went from {} to {}.".format(*map(number, self.perplexity)))
        if any(self.layers.values()):
            worst = max(self.layers, key=self.layers.__getitem__)
            lines.append(f"{worst} has the largest share, {self.layers[worst] / self.drift:.0%}.")
        return lines

    def to_dict(self) -> dict[str, Any]:
        """As `layerkeep audit --json` prints it."""
        document = asdict(self) | {"fragility": self.fragility}
        for key in ("accuracy", "perplexity"):
            document[key] = document[key] and dict(zip(("before", "after"), document[key], strict=True))
        return document | {"interval": self.interval and list(self.interval)}

    def __repr__(self) -> str:
        columns = layer_columns(self)
        layers = [
            [
                name,
                *("-" if (value := column[name]) is None else number(value) for column in columns.values()),
            ]
            for name in self.layers
        ]
        changes = [
            [_end_of(change.input), number(change.drift), _start_of(change.before), _start_of(change.after)]
            for change in self.changes
        ]
        parts = ["\n".join(self.verdict), table(["layer", *columns], layers)]
        if changes:
            parts.append(table(["most changed input", "drift", "before", "after"], changes))
        return "\n\n".join(parts)


def layer_columns(audit: Audit) -> dict[str, Mapping[str, float | None]]:
    """The figures by layer, under their headings."""
    columns: dict[str, Mapping[str, float | None]]
    columns = {"drift": audit.layers, "alone": audit.alone, "‖Δ‖": audit.moved, "fragility": audit.fragility}
    if audit.eigenvalues:
        columns["top eigenvalue"] = audit.eigenvalues
    return columns


def _start_of(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 1]}…"


def _end_of(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[1 - _SHOWN_CHARACTERS :]}"
