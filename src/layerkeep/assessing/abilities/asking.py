"""Putting to two language models all that an audit asks them: the checks, a user's prompts, and tasks."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from layerkeep.assessing.abilities.answering import Respondent
from layerkeep.assessing.abilities.checks import checks_for
from layerkeep.assessing.abilities.examination import Pair, examined, examples_of
from layerkeep.assessing.abilities.harness import Scores, task_results
from layerkeep.assessing.abilities.near import near_questions
from layerkeep.assessing.abilities.own_prompts import own_questions
from layerkeep.assessing.abilities.shares import Example, Mark
from layerkeep.calling.batches import Batch
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.kinds.kind import Kind
from layerkeep.kinds.vision_language import has_images
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.wrappers import unwrap
from layerkeep.writing.passages import Passage, TokenBatches, as_batches
from layerkeep.writing.rows import Row, Rows, read_rows
from layerkeep.writing.vocabulary import Vocabulary

_NEAR_PROMPTS = 32


@dataclass(frozen=True)
class Wishes:
    """The arguments of `audit` that bear on what is asked."""

    checks: bool
    prompts: Rows | None
    label_column: str | None
    tasks: Sequence[str]
    task_samples: int | None
    samples: int | None
    seed: int


@dataclass(frozen=True)
class Answers:
    marks: list[Mark] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    scores: Scores = field(default_factory=dict)
    of_base: TokenBatches = field(default_factory=list)
    """The user's prompts, each with the base's answer."""


def words_of(base: nn.Module, kind: Kind, tokenizer: Any, wishes: Wishes) -> Vocabulary | None:
    """None for a model that cannot be asked."""
    if wishes.label_column and wishes.prompts is None:
        raise LayerkeepError("label_column= groups the rows of prompts=. Give those, or leave it out.")
    if kind.reads_rows and tokenizer is not None and hasattr(unwrap(base), "generation_config"):
        return Vocabulary(tokenizer, unwrap(base), None)
    if wishes.prompts is not None or wishes.tasks:
        raise LayerkeepError(
            "Only a causal language model of Transformers answers prompts and tasks (--tasks), and in Python "
            "it needs tokenizer= and no forward=. Give any other model its old inputs as data (--old DATA)."
        )
    return None


def rows_and_batches(
    new: Rows | None, kind: Kind, words: Vocabulary | None
) -> tuple[list[Row], Iterable[Batch] | None]:
    """The new task in both forms. What may hold images gives no rows, whose prompts would lack them."""
    is_text = isinstance(new, str | os.PathLike) or (isinstance(new, list) and not any(map(has_images, new)))
    if words and new is not None and (is_text or not kind.content):
        rows = read_rows("new", new, words)
        return rows, [
            {"input_ids": torch.tensor([row.tokens]), "labels": torch.tensor([row.labels])} for row in rows
        ]
    if isinstance(new, str | os.PathLike):
        raise LayerkeepError(
            "new= may be a path only for a language model with its tokenizer=. Give batches."
        )
    return [], new


def asked(
    base: nn.Module, tuned: nn.Module, words: Vocabulary, new: Sequence[Row], wishes: Wishes
) -> Answers:
    """What can fail on a user's input goes first."""
    base, tuned, seed = unwrap(base), unwrap(tuned), wishes.seed
    groups = []
    if wishes.prompts is not None:
        groups.append(own_questions(wishes.prompts, wishes.label_column, words, wishes.samples, seed))
    tasks = [wishes.tasks] if isinstance(wishes.tasks, str) else wishes.tasks
    marks, scores = task_results(base, tuned, words, tasks, wishes.task_samples, seed) if tasks else ([], {})
    if wishes.checks:
        groups.append(checks_for(words))
    if new:
        groups.append(
            near_questions(base, words, new, min(wishes.samples or _NEAR_PROMPTS, _NEAR_PROMPTS), seed)
        )

    both = Respondent(base, words), Respondent(tuned, words)
    pairs = [pair for questions in groups if questions for pair in examined(*both, questions)]
    own = [_as_passage(pair) for pair in pairs if pair.question.source in ("own", "unlabelled")]
    marks += [pair.mark for pair in pairs]
    return Answers(marks, examples_of(*both, pairs), scores, as_batches(own, words.padding))


def _as_passage(pair: Pair) -> Passage:
    prompt, answer = pair.question.tokens, pair.before.tokens
    return Passage([*prompt, *answer], 0, labels=[*[IGNORED_LABEL] * len(prompt), *answer])
