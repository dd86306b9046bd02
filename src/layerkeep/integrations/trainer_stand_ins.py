"""What stands in for a model's old data under a Trainer, from the trainer's own rows."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from transformers import Trainer

from layerkeep import LayerkeepError
from layerkeep.calling.batches import Batch, in_batches
from layerkeep.integrations.running_trainer import training_loader
from layerkeep.integrations.trainer_inputs import Collated
from layerkeep.integrations.trainer_text import TrainerText, say
from layerkeep.kinds import kind_of, likelihood_under_a_new_head
from layerkeep.kinds.kind import Kind, longest_text
from layerkeep.kinds.stand_ins import Inputs, StandIns, as_stand_ins, digest, some_of
from layerkeep.kinds.vision_language import VisionLanguage, WithImages, has_images
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import warn

_FOR_EVERY_KIND = ("keep", "samples")
_BEYOND_TEXT = re.compile("^(image|video|audio)s?$|pixel_values|input_features")


class _Tuning(NamedTuple):
    trainer: Trainer
    kind: Kind
    batches: list[Batch]
    """Empty for a language model that learns only text."""
    as_text: list[Batch] | None
    """For a language model that learns on images."""
    identity: str = ""
    """Of its rows, whatever the size of the batches."""
    likelihood: str | None = None
    """Unless the model's kind decides."""


@dataclass
class TrainerStandIns:
    text: TrainerText
    likelihood: str | None
    _taught: dict[str, list[Batch]] = field(default_factory=dict)
    """By its identity, each tuning's batches. They stay in memory only."""
    _likelihoods: dict[str, str | None] = field(default_factory=dict)
    """By identity too: a head that was new stays free while it goes on learning the same rows."""

    def key(self, trainer: Trainer) -> str:
        """It takes all the inputs that the probes hold, also those of earlier tunings, to know it."""
        return self._key(self._read(trainer))

    def remember(self, trainer: Trainer) -> None:
        """So that later tunings are held on this one's inputs."""
        self._remember(self._read(trainer))

    def made(self, trainer: Trainer) -> tuple[StandIns, str | None]:
        """With the likelihood under which they are to be held."""
        tuning = self._read(trainer)
        made = self._made(tuning) if tuning.batches else self.text.written(trainer)
        self._remember(tuning)
        return made, self.likelihood or tuning.likelihood

    def _made(self, tuning: _Tuning) -> StandIns:
        trainer, kind, batches, as_text, *_ = tuning
        model: Any = trainer.model
        tokenizer, seed = self.text.tokenizer_of(trainer), trainer.args.seed
        samples, earlier = self.text.samples(trainer), self._earlier(tuning)
        count = max(1, samples // 2 // max(1, len(earlier)))
        kept = [batch for each in earlier.values() for batch in some_of(each, count, seed)]
        if isinstance(kind, VisionLanguage):
            text = self.text.written(trainer, as_text)
            images = kind.on_images(model, tokenizer, samples, seed, batches)
            made: StandIns = WithImages.of(text, replace(images, written=[*images.written, *kept]))
        else:
            say(trainer.args, f"The outputs of the {kind.name} will be held on stand-ins for its old data.")
            made = as_stand_ins(kind.stand_in(model, tokenizer, samples, seed, batches), seed)
            kept += self._kept(tuning, trainer.args.per_device_train_batch_size)
            written = [*made.written, *kind.held(model, kept)]
            made = Ranks.current().gather(Inputs(written, made.held_out, True, made.key))[0]
        assert isinstance(made, Inputs)
        return replace(made, key=Ranks.current().gather(self._key(tuning))[0])

    def _read(self, trainer: Trainer) -> _Tuning:
        model: Any = trainer.model
        kind, loader = kind_of(model, self.likelihood), training_loader(trainer)
        if isinstance(kind, VisionLanguage):
            batches: list[Batch] = []
            with suppress(LayerkeepError):  # as for preferences and rewards, whose text is read otherwise
                batches = Collated(loader.dataset, loader.collate_fn).alone
            if any(map(has_images, batches)) and all("input_ids" in batch for batch in batches):
                shown = list(filter(has_images, batches))
                return _Tuning(trainer, kind, shown, kind.as_text(batches), digest(shown))
            names = chain(*batches, getattr(trainer.train_dataset, "column_names", None) or ())
            if any(map(_BEYOND_TEXT.search, names)):
                warn("The images, video or audio cannot be read, so only text is held and measured.")
        if kind.reads_rows:
            return _Tuning(trainer, kind, [], None)
        given = {name for name, value in self.text.options.items() if value is not None}
        if unfit := sorted(given.difference(_FOR_EVERY_KIND)):
            raise LayerkeepError(
                f"{unfit[0]}= is for a language model, and this is a {kind.name}. Leave it out."
            )
        rows, size = Collated(loader.dataset, loader.collate_fn), trainer.args.per_device_train_batch_size
        identity = digest(rows.alone)
        likelihood = self.likelihood or self._likelihoods.get(identity) or likelihood_under_a_new_head(model)
        return _Tuning(trainer, kind_of(model, likelihood), rows.in_batches(size), None, identity, likelihood)

    def _kept(self, tuning: _Tuning, size: int) -> list[Batch]:
        """Those of `keep=`: texts, or rows like the trainer's."""
        trainer, kind = tuning[:2]
        entries = self.text.options.get("keep")
        if not entries or kind.reads_rows:
            return []
        if all(isinstance(entry, Mapping) for entry in entries):
            return Collated(entries, training_loader(trainer).collate_fn).in_batches(size)
        texts = [getattr(entry, "prompt", None) or getattr(entry, "completion", entry) for entry in entries]
        if kind.content not in ("text", None) or not all(isinstance(text, str) for text in texts):
            raise LayerkeepError(f"For this {kind.name}, keep= takes rows like the trainer's. Give those.")
        tokenizer = self.text.tokenizer_of(trainer)
        return in_batches(kind.encoded(tokenizer, texts, None, longest_text(kind.config, None)), size)

    def _earlier(self, tuning: _Tuning) -> dict[str, list[Batch]]:
        return {name: each for name, each in self._taught.items() if name != tuning.identity}

    def _key(self, tuning: _Tuning) -> str:
        keys = [self.text.key(tuning.trainer, tuning.as_text)] if tuning.kind.reads_rows else []
        if not tuning.batches:
            return keys[0]
        held = [tuning.identity, digest(self._kept(tuning, 1)), *self._earlier(tuning)]
        return digest([keys + sorted(held)])

    def _remember(self, tuning: _Tuning) -> None:
        if tuning.kind.reads_rows:
            self.text.remember(tuning.trainer, tuning.as_text)
        if tuning.batches:
            self._taught[tuning.identity] = tuning.batches
            self._likelihoods[tuning.identity] = tuning.likelihood
