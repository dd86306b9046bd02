"""The text that stands in for a language model's old data under a Trainer, from the trainer's own rows."""

import logging
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from rich.console import Console
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments

from layerkeep import LayerkeepError
from layerkeep.system.errors import explaining
from layerkeep.writing.generation import (
    NEAR_SAMPLES,
    SelfGenerated,
    check_options,
    generator_in,
    listed,
    self_generated,
)
from layerkeep.writing.rows import Row, Rows, entries, key_of, read_rows
from layerkeep.writing.vocabulary import Vocabulary

OPTIONS = ("keep", "everywhere", "prompts", "texts", "samples", "length", "chat", "batch_size")

_MOST_SAMPLES_A_STEP, _STEPS_A_SAMPLE = 4, 2
_FEWEST_SAMPLES, _MOST_SAMPLES = 64, 1024


class _Read(NamedTuple):
    words: Vocabulary
    new: list[Row]
    kept: list[Row]
    earlier: list[list[Row]]
    key: str
    """Of all these rows, since the probes hold words of each."""


@dataclass
class TrainerText:
    tokenizer: Any
    options: dict[str, Any]
    """For `self_generated`."""
    _taught: dict[str, tuple[int, list[Row]]] = field(default_factory=dict)
    """By its key, each tuning's rows, after the size of their tokenizer. They stay in memory only."""

    def __post_init__(self) -> None:
        check_options(**self.options)
        self.options |= {name: listed(name, self.options.get(name)) for name in ("prompts", "texts")}
        if self.options.get("keep") is not None:  # a missing file is named now, and an iterator is read once
            self.options["keep"] = [entry for _, entry in entries("keep", self.options["keep"])]

    def tokenizer_of(self, trainer: Trainer) -> Any:
        return trainer.processing_class if self.tokenizer is None else self.tokenizer

    def samples(self, trainer: Trainer) -> int:
        """A short run would not get to all of the usual number, and a long one would learn them by heart."""
        steps = trainer.state.max_steps
        usual = min(max(_FEWEST_SAMPLES, _MOST_SAMPLES_A_STEP * steps), NEAR_SAMPLES)
        return self.options.get("samples") or min(max(usual, steps // _STEPS_A_SAMPLE), _MOST_SAMPLES)

    def key(self, trainer: Trainer, rows: Rows | None = None) -> str:
        """`rows` take the place of the trainer's, here and below."""
        return self._read(trainer, rows).key

    def remember(self, trainer: Trainer, rows: Rows | None = None) -> None:
        read = self._read(trainer, rows)
        self._taught[key_of(read.new)] = len(read.words.tokenizer), read.new

    def written(self, trainer: Trainer, rows: Rows | None = None) -> SelfGenerated:
        """Near the trainer's rows, and with those of the tunings before."""
        words, new, kept, earlier, key = self._read(trainer, rows)
        samples = self.samples(trainer)
        kept = kept + [
            row for each in earlier for row in _spread(each, max(samples, NEAR_SAMPLES) // len(earlier))
        ]
        say(trainer.args, "The model is writing text near the new data, on which its answers will be held.")
        if earlier:
            say(trainer.args, "It also holds them on the data of this callback's earlier tunings.")
        options: dict[str, Any] = {**self.options, "samples": samples, "near": new, "keep": kept or None}
        with trainer.accelerator.autocast():
            written = self_generated(
                trainer.model,  # type: ignore[arg-type]
                words.tokenizer,
                **options,
                seed=trainer.args.seed,
                progress=not trainer.args.disable_tqdm,
            )
        if written.style:
            say(
                trainer.args,
                f"The style of the new answers is taken as wanted on all inputs: {written.style}. To keep "
                "it to inputs like the new ones, pass everywhere=False.",
            )
        return replace(written, key=key)

    def _read(self, trainer: Trainer, rows: Rows | None) -> _Read:
        tokenizer = self.tokenizer_of(trainer)
        if tokenizer is None:
            raise LayerkeepError(
                "KeeperCallback has no old data, and no tokenizer with which the model could write some. "
                "Give it tokenizer= or data=, or give the trainer its processing_class."
            )
        words = Vocabulary(tokenizer, generator_in(trainer.model), self.options.get("chat"))
        new = _trainer_rows(trainer, words) if rows is None else read_rows("train_dataset", rows, words)
        kept = read_rows("keep", self.options.get("keep"), words, as_turns=True)
        own = key_of(new)
        earlier = [
            each
            for other, (size, each) in self._taught.items()
            if other != own and size == len(words.tokenizer)
        ]
        key = key_of(chain(new, kept, *earlier), self.options["prompts"])
        return _Read(words, new, kept, earlier, key)


def _spread(rows: list[Row], count: int) -> list[Row]:
    """Evenly, since a file may be sorted by topic."""
    return rows if len(rows) <= count else [rows[place * len(rows) // count] for place in range(count)]


def _trainer_rows(trainer: Trainer, words: Vocabulary) -> list[Row]:
    remedy = "Give the callback data=lk.self_generated(model, tokenizer, near=your_prompts)."
    rows: Any = trainer.train_dataset
    if isinstance(rows, IterableDataset) and iter(rows) is iter(rows):
        raise LayerkeepError(
            f"The trainer's data can be read only once, so training would lose rows. {remedy}"
        )
    try:
        return read_rows("train_dataset", rows, words)
    except LayerkeepError as error:
        # Then the collator may be what makes tokens of them.
        with explaining(
            (Exception,), f"The trainer's data cannot be read: {error} Its collator fails", remedy
        ):
            batches = (trainer.data_collator([row]) for _, row in entries("train_dataset", rows))
            return read_rows("train_dataset", batches, words)


def say(args: TrainingArguments, message: str) -> None:
    logging.getLogger(__name__).info(message)
    if args.process_index == 0 and not args.disable_tqdm:
        Console(stderr=True).out(f"layerkeep: {message}", highlight=False)
