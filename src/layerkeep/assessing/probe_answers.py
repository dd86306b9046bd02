"""Answers that have changed, where the old model is gone and only what its probes recorded is left."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerkeep.calling.objective import Objective
from layerkeep.calling.padding import SCORED
from layerkeep.calling.prediction import IGNORED_LABEL, Prediction
from layerkeep.kinds.classifier import class_names
from layerkeep.kinds.decoding import answer_tokens, answered
from layerkeep.kinds.kind import Kind, is_attended, stock_model
from layerkeep.kinds.seq2seq import ANSWER_LENGTH, without_answer
from layerkeep.protection.survey import DriftedProbe
from layerkeep.writing.decoding import decode
from layerkeep.writing.vocabulary import Vocabulary

_TRIED, _TEXTS_TRIED, _SHOWN = 4, 8, 3
_TOKENS_AFTER_A_FORK = 20
# In nats. Below this, rounding in half precision may be all that has changed the likeliest token.
_LEAST_DRIFT_AT_A_FORK = 0.02
_CUT = "…"
_OF_TEXT = {"input_ids", "attention_mask", "labels"}


class ChangedAnswer(NamedTuple):
    input: str
    before: str
    after: str
    is_forked: bool = False
    """Whether both go on from the same words of the old answer."""


def changed_answers(ranked: Sequence[DriftedProbe], kind: Kind, tokenizer: Any) -> list[ChangedAnswer]:
    """Those of the first few probes. Call it while `examining` the Keeper."""
    tokenizer = tokenizer if hasattr(tokenizer, "decode") else None
    if kind.reads_rows and tokenizer is not None and (made := [each for each in ranked if each.is_made]):
        found = _written_again(made, tokenizer)
    else:
        found = (_predicted_again(each, kind, tokenizer) for each in ranked[:_TRIED])
    return list(islice((each for each in found if each.before != each.after), _SHOWN))


def _written_again(ranked: Sequence[DriftedProbe], tokenizer: Any) -> Iterator[ChangedAnswer]:
    """The old answers were sampled, so a new one that was written from the start would differ by luck."""
    model = ranked[0].objective.model
    words = Vocabulary(tokenizer, model, None)
    passages = [passage for each in ranked if (passage := _parted(each, words))]
    chats = any(each.is_chat for each in passages)  # a chat model's plain text says little
    tried = [each for each in passages if each.is_chat == chats][:_TEXTS_TRIED]
    if not (forks := sorted(filter(None, map(_fork_in, tried)), key=lambda each: -each.drift)[:_SHOWN]):
        return
    written = [fork.passage.tokens[: fork.place] for fork in forks]

    def likeliest(running: list[int], logits: Tensor) -> list[int | None]:
        tokens = logits.argmax(1).tolist()
        for place, token in zip(running, tokens, strict=True):
            written[place].append(token)
        return [None if token in words.ends else token for token in tokens]

    room = words.context - max(map(len, written)) if words.context else _TOKENS_AFTER_A_FORK
    decode(model, list(map(list, written)), likeliest, words.padding, min(room, _TOKENS_AFTER_A_FORK))
    for (passage, place, _), new in zip(forks, written, strict=True):
        before, after = (
            words.tokenizer.decode(each[passage.start :], skip_special_tokens=True).strip()
            + _CUT * (each[-1] not in words.ends)
            for each in (passage.tokens[: place + _TOKENS_AFTER_A_FORK], new)
        )
        yield ChangedAnswer(words.exchanges(new[: passage.start], 0)[-1].prompt, before, after, True)


class _Passage(NamedTuple):
    drifted: DriftedProbe
    tokens: list[int]
    """Up to the end of the first answer."""
    start: int
    """Of that answer."""
    scored: list[int]
    """For each recorded row, the place of the token that it predicts."""
    is_chat: bool


class _Fork(NamedTuple):
    passage: _Passage
    place: int
    drift: float


def _parted(drifted: DriftedProbe, words: Vocabulary) -> _Passage | None:
    """None for a probe with more than text, or whose first answer is not scored."""
    batch = drifted.probe.batch
    if not isinstance(batch, Mapping) or "input_ids" not in batch or batch.keys() - _OF_TEXT:
        return None
    is_real = is_attended(batch)
    tokens, labels = (batch.get(key, batch["input_ids"])[is_real].tolist() for key in ("input_ids", "labels"))
    scored = [place for place, label in enumerate(labels) if place and label != IGNORED_LABEL]
    turn = words.answer_start(tokens)
    start = turn or max(scored[0], len(tokens) // 3)
    stop = next((at + 1 for at in range(start, len(tokens)) if tokens[at] in words.ends), len(tokens))
    if not any(start <= place < stop for place in scored):
        return None
    return _Passage(drifted, tokens[:stop], start, scored, bool(turn))


def _fork_in(passage: _Passage) -> _Fork | None:
    """The most drifted place at which the answer has the old model's likeliest token, and not the new's."""
    probe, objective = passage.drifted[:2]
    rows, (recorded, classes) = objective.predict(probe.batch).scored.rows, probe.reference
    old = recorded.argmax(1) if classes is None else classes[:, 0]
    columns = old, rows.argmax(1), probe.reference.divergence(objective.family, rows)
    forks = [
        _Fork(passage, place, drift)
        for place, then, now, drift in zip(passage.scored, *(each.tolist() for each in columns), strict=True)
        if passage.start <= place < len(passage.tokens) and passage.tokens[place] == then != now
        if drift >= _LEAST_DRIFT_AT_A_FORK
    ]
    return max(forks, key=lambda each: each.drift, default=None)


def _predicted_again(drifted: DriftedProbe, kind: Kind, tokenizer: Any) -> ChangedAnswer:
    (batch, reference), objective = (drifted.probe.batch, drifted.probe.reference), drifted.objective
    keys = batch.keys() if isinstance(batch, Mapping) else set()
    new = objective.predict(batch)
    shown = f"held-out input {drifted.number}"
    if tokenizer is not None and "input_ids" in keys:
        sample = {key: batch[key][0] for key in keys & {"input_ids", "attention_mask"}}
        targets = None if new.targets is None else new.targets[0]
        shown = kind.shown_input(sample, tokenizer, targets, len(reference.outputs) - drifted.worst_row)
    if new.likelihood == "cosine":
        cosine = torch.cosine_similarity(reference.outputs, new.scored.rows.cpu()).min()
        return ChangedAnswer(shown, "a vector", f"one with a cosine of {cosine:.3f} to that")
    if tokenizer is not None and SCORED in keys:
        start = batch["decoder_input_ids"][:, : int(batch[SCORED][0].int().argmax()) + 1]
        length = max(ANSWER_LENGTH, int(batch[SCORED].sum()))
        pair = batch, answered(objective.model, without_answer(batch), length, start)
        before, after = (tokenizer.decode(answer_tokens(each, 0), skip_special_tokens=True) for each in pair)
        return ChangedAnswer(shown, before, after)
    old, classes = _as_recorded(new, drifted), class_names(stock_model(objective.model))
    answers: list[str | None] = [None, None]
    if not (keys and kind.is_incomplete(without_answer(batch))):  # the old model would have to write again
        answers = [
            kind.whole_answer(_replaying(objective, each), batch, tokenizer, classes) for each in (old, new)
        ]
    if None in answers:
        rows = [(each, each.scored.rows[drifted.worst_row]) for each in (old, new)]
        answers = [kind.shown_answer(*each, tokenizer, classes) for each in rows]
    return ChangedAnswer(shown, str(answers[0]), str(answers[1]))


def _as_recorded(prediction: Prediction, drifted: DriftedProbe) -> Prediction:
    """With the old outputs at the scored positions. Scoring the outputs' own places tells which those are."""
    outputs, widths = prediction.outputs.float().cpu(), [part.shape[-1] for part in prediction.parts]

    def holding(values: Tensor) -> Prediction:
        return replace(prediction, choose_outputs=lambda _: values.view(outputs.shape).split(widths, -1))

    places = holding(torch.arange(outputs.numel(), dtype=torch.float64)).scored.rows.long()
    recorded, classes = drifted.probe.reference
    rows = torch.full(places.shape, -1e4)  # classes that were added since had no chance
    if classes is None:
        rows[:, : recorded.shape[1]] = recorded
    else:  # the classes that were not kept share what is left
        rows.scatter_(1, classes.long(), recorded.float())
        rest = (1 - rows.exp().sum(1, keepdim=True)).clamp(min=1e-9) / rows.shape[1]
        rows = torch.logaddexp(rows, rest.log())
    return holding(outputs.flatten().index_put((places,), rows))


def _replaying(objective: Objective, prediction: Prediction) -> Objective:
    replaying = copy.copy(objective)
    replaying.predict = lambda batch: prediction  # type: ignore[method-assign]
    return replaying
