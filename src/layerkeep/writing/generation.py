"""`layerkeep.self_generated`: text that a language model writes itself, to stand in for its old data."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerkeep.calling import noise
from layerkeep.calling.measuring import measuring
from layerkeep.calling.packing import input_device
from layerkeep.calling.probes import Probe, Probes
from layerkeep.system.checks import check_count
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.out_of_memory import explaining_memory
from layerkeep.system.progress import showing_progress
from layerkeep.system.sharding.gathering import gathering
from layerkeep.system.wrappers import unwrap
from layerkeep.writing import sampler
from layerkeep.writing.openings import Openings, Prompt, free_what_is_taught
from layerkeep.writing.passages import Passage, TokenBatches, as_batches
from layerkeep.writing.rows import Rows, key_of, read_rows
from layerkeep.writing.style import Style, wanted_style
from layerkeep.writing.vocabulary import Vocabulary

NEAR_SAMPLES, _NEAR_LENGTH = 160, 36
_GENERAL_SAMPLES, _GENERAL_LENGTH = 384, 64
_NEAR_SHARE = 1 / 2
_HELD_OUT_SHARE = 1 / 6
_LEAST_KEPT_SHARE = 1 / 2  # of the samples


@dataclass(frozen=True)
class SelfGenerated:
    """Batches of `input_ids`, `attention_mask` and `labels`. Every pass over it gives the same ones."""

    written: TokenBatches = field(repr=False)
    held_out: TokenBatches = field(repr=False)
    """Written by the model too. A Keeper only measures on these."""
    own: TokenBatches = field(repr=False)
    """The user's texts, which a Keeper does not store unless it is asked to."""
    has_near: bool
    style: Style | None
    key: str = field(repr=False)
    """Made from the user's words. It locks the probes that hold some."""
    trained_as: Mapping[tuple[int, ...], Passage] = field(repr=False)
    """By its tokens and labels, the passage as it is trained on."""

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for batch in (*self.written, *self.held_out, *self.own):
            yield {key: value.clone() for key, value in batch.items()}

    def __len__(self) -> int:
        return len(self.written) + len(self.held_out) + len(self.own)

    def finish(self, probes: Probes, for_training: bool) -> Probes:
        """Probes that were recorded on these passages, in the wanted style, with the private ones marked."""

        def finished(probe: Probe) -> Probe:
            is_real = probe.batch["attention_mask"].bool()
            tokens, labels = (probe.batch[key][is_real].tolist() for key in ("input_ids", "labels"))
            passage = self.trained_as.get((*tokens, *labels))
            if passage is None or passage.tokens == tokens:
                return replace(probe, is_private=passage is None or passage.is_private)
            (batch,), reference = as_batches([passage], 0), probe.reference
            for place in passage.taught if for_training else ():
                row = int((batch["labels"][0, 1:place] >= 0).sum())
                reference = reference.with_certain(row, passage.tokens[place])
                batch["labels"][0, place] = passage.tokens[place]
            return Probe(batch, reference, is_private=True)

        return replace(probes, members=list(map(finished, probes.members)))


def self_generated(
    model: nn.Module,
    tokenizer: Any,
    *,
    near: Rows | None = None,
    keep: Rows | None = None,
    everywhere: bool | None = None,
    prompts: Iterable[Prompt] | None = None,
    texts: Iterable[str] | None = None,
    samples: int | None = None,
    length: int | None = None,
    seed: int = 0,
    chat: bool | None = None,
    batch_size: int = 64,
    progress: bool = True,
    distributed: bool = True,
) -> SelfGenerated:
    """Sample text from a causal language model as it is now. Use the result wherever old data is asked for.

    The model's generation configuration is ignored, so that the text follows the model's own distribution.

    Args:
        model: A Hugging Face causal language model, with or without PEFT adapters.
        tokenizer: Its tokenizer.
        near: The new task's rows: texts, conversations, a `Dataset` in a shape of TRL's, batches of tokens,
            or a file's path. Half of the passages then begin like these, which is where answers are lost.
        keep: Inputs of your own to protect as well, in any of those forms. They need no answers.
        everywhere: Whether the way that the new answers are written is wanted on all inputs. By default it
            is, if they share an opening or a closing around a content that varies.
        prompts: Texts to continue, taken in turn, in place of the general passages. A chat model answers them
            as the user's message, and a prompt may also be a list of messages.
        texts: Your own old texts, which are cut into passages. They shape the curvature, and are not stored.
        samples: How many passages to sample: by default 160 with `near`, and else 384.
        length: The most tokens that are sampled for each: by default 36 with `near`, and else 64. Fewer are,
            if the model's context is too short.
        seed: The same seed gives the same text on the same hardware. Elsewhere, rounding changes some
            passages.
        chat: Whether to write conversations through the chat template. By default, a model that has a
            template writes conversations and plain text in equal shares, and answers all prompts.
        batch_size: How many passages are sampled at once. Lower it if memory runs out.
        progress: Whether to show a progress bar on a terminal, or a line elsewhere.
        distributed: Under torch.distributed every rank makes this call, and they share the work. With
            False, this process samples alone.
    """
    has_near = near is not None
    samples = (NEAR_SAMPLES if has_near else _GENERAL_SAMPLES) if samples is None else samples
    length = (_NEAR_LENGTH if has_near else _GENERAL_LENGTH) if length is None else length
    check_options(samples=samples, length=length, batch_size=batch_size, seed=seed, everywhere=everywhere)
    generator, ranks = generator_in(model), Ranks.current() if distributed else Ranks()
    words, prompts = Vocabulary(tokenizer, generator, chat), listed("prompts", prompts)
    with ranks.together():
        rows = read_rows("near", near, words), read_rows("keep", keep, words, as_turns=True)
    new, kept = ranks.gather(rows)[0]

    openings, near_count = Openings(words, length, seed), round(_NEAR_SHARE * samples) * has_near
    others = samples - near_count
    passages = openings.prompted(prompts, others) if prompts else openings.general(others, has_near)
    passages += openings.near(new, near_count) + openings.kept(kept, round(_LEAST_KEPT_SHARE * samples))
    openings.fit(passages)
    own = openings.cut(listed("texts", texts) or [])

    device = input_device(generator).type
    is_mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with (
        explaining_memory("sampling text", "Lower batch_size or length."),
        measuring(model),
        torch.autocast(device) if is_mixed else nullcontext(),
        gathering(model),
        torch.no_grad(),
        showing_progress(progress and ranks.rank == 0),
    ):
        with ranks.together():
            style = wanted_style(
                generator, words, [each for row in new for each in row.exchanges], everywhere
            )
        style = ranks.gather(style)[0]
        passages = sampler.finished(generator, passages, words.padding, seed, batch_size, ranks)
    if new:
        free_what_is_taught(passages, new)

    # By lot and not by place, since prompts and conversations come in turns. All that is kept is trained on.
    order = [passages[place] for place in np.argsort(noise.uniform(seed, np.arange(samples)))]
    order = [passage for passage in order if passage.is_scored]
    count = round(_HELD_OUT_SHARE * len(order))
    held_out, trained = order[:count], order[count:] + passages[samples:]
    # Were a style without a frame left free in the drift, that would read 0 whatever the answers lose.
    styled = [style.applied(each, words) if style else each for each in trained]
    styled += [style.applied(each, words) if style and not style.is_unspoken else each for each in held_out]
    trained_as = {
        (*plain.tokens, *plain.labels): other for plain, other in zip(trained + held_out, styled, strict=True)
    }
    written, measured, cut = (
        as_batches([each for each in part if each.is_scored], words.padding)
        for part in (trained, held_out, own)
    )
    return SelfGenerated(written, measured, cut, has_near, style, key_of([*new, *kept], prompts), trained_as)


def check_options(everywhere: object = None, **counts: Any) -> None:
    for name, least in (("samples", 1), ("length", 2), ("batch_size", 1), ("seed", 0)):
        if counts.get(name) is not None:
            check_count(name, counts[name], least)
    if everywhere not in (None, True, False):
        raise LayerkeepError(f"everywhere must be True, False or None; got {everywhere!r}.")


def generator_in(model: object) -> Any:
    inner: Any = unwrap(model) if isinstance(model, nn.Module) else None
    can_generate = callable(getattr(inner, "generate", None)) and getattr(inner, "can_generate", bool)()
    if not can_generate or inner.config.is_encoder_decoder:
        remedy = "Give" if can_generate else "Load it with its language-model head, or give"
        raise LayerkeepError(
            f"Only a causal language model can write its own old data, and a {type(inner or model).__name__} "
            f"is not one. {remedy} the Keeper old data of your own."
        )
    return inner


def listed(name: str, given: Iterable[Any] | None) -> list[Any] | None:
    if given is None:
        return None
    found = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else []
    if not found or isinstance(given, Mapping):
        raise LayerkeepError(
            f"{name}= must be a list of texts with at least one in it. Give one, or leave it out."
        )
    return found
