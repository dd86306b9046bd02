"""Standard benchmarks on both models. lm-evaluation-harness runs and scores them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

from layerkeep.assessing.abilities.shares import Mark
from layerkeep.calling.measuring import measuring
from layerkeep.calling.sampling import own_random_state
from layerkeep.system.errors import LayerkeepError, explaining, warn
from layerkeep.system.extras import library
from layerkeep.system.text_table import finite_or_none
from layerkeep.system.user_text import listing
from layerkeep.writing.vocabulary import Vocabulary

Scores: TypeAlias = dict[str, dict[str, dict[str, float | None]]]
"""By task and metric, the harness's figure "before" and "after"."""

_BATCH_SIZE = 8


def task_results(
    base: Any, tuned: Any, words: Vocabulary, names: Sequence[str], limit: int | None, seed: int
) -> tuple[list[Mark], Scores]:
    """`names` are those of the harness, or paths of its YAML files."""
    registered = [name for name in names if not Path(name).is_file()]
    manager = library("lm_eval.tasks", "tasks").TaskManager(include_defaults=bool(registered))
    if unknown := [name for name in registered if name not in manager.all_tasks]:
        hint = "".join(
            f" Did you mean {name!r}?" for name in get_close_matches(unknown[0], manager.all_tasks, 1)
        )
        raise LayerkeepError(
            f"{unknown[0]!r} is neither a task of lm-evaluation-harness nor a file.{hint} "
            "`lm-eval ls tasks` lists them."
        )
    options = {"tasks": list(names), "task_manager": manager, "limit": limit, "fewshot_random_seed": seed}
    before, after = (_evaluated(model, words, options) for model in (base, tuned))
    marks = [
        mark for task, own in before["samples"].items() for mark in _marks(task, own, after["samples"][task])
    ]
    if ungraded := sorted(before["samples"].keys() - {mark.ability for mark in marks}):
        warn(
            f"No metric of {listing(ungraded)} calls each answer right or wrong, so the verdict and "
            "--max-lost leave that out. Compare its figures yourself."
        )
    scores: Scores = {
        task: {
            metric.removesuffix(",none"): {
                "before": finite_or_none(float(value)),
                "after": finite_or_none(float(after["results"][task][metric])),
            }
            for metric, value in figures.items()
            if "," in metric and "_stderr," not in metric and isinstance(value, Real)
        }
        for task, figures in before["results"].items()
    }
    return marks, scores


def _evaluated(model: Any, words: Vocabulary, options: Mapping[str, Any]) -> Any:
    harness, wrappers = library("lm_eval", "tasks"), library("lm_eval.models.huggingface", "tasks")
    with (
        explaining((Exception,), "lm-evaluation-harness failed", "Check the task, and that its data loads."),
        own_random_state(0),
        measuring(model),
        # The harness would tie embeddings that a tuning has untied, and gives the tokenizer a padding.
        mock.patch.object(model, "tie_weights"),
    ):
        wrapped = wrappers.HFLM(model, tokenizer=copy.deepcopy(words.tokenizer), batch_size=_BATCH_SIZE)
        return harness.simple_evaluate(wrapped, apply_chat_template=words.chats, bootstrap_iters=0, **options)


def _marks(task: str, before: Sequence[Any], after: Sequence[Any]) -> Iterator[Mark]:
    """By the task's first filter, and its first metric that calls each answer right or wrong."""
    old, new = (
        {sample["doc_id"]: sample for sample in own if sample["filter"] == before[0]["filter"]}
        for own in (before, after)
    )
    for metric in before[0]["metrics"] if before else ():
        values = [sample.get(metric) for own in (old, new) for sample in own.values()]
        if all(isinstance(value, Real) and value in (0, 1) for value in values):
            for number, sample in old.items():
                yield Mark(task, "tasks", bool(sample[metric]), bool(new[number][metric]))
            return
