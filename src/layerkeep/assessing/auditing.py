"""`layerkeep.audit`: which abilities and answers a finished update cost, and in which layers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from layerkeep.assessing import by_layer, inputs
from layerkeep.assessing.abilities.asking import Answers, Wishes, asked, rows_and_batches, words_of
from layerkeep.assessing.abilities.shares import NEAR, Example, Source, abilities_in, totals_in
from layerkeep.assessing.audit_result import Audit, Change
from layerkeep.assessing.comparison import SideBySide
from layerkeep.assessing.update import update_between
from layerkeep.calling.batches import Batch
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Forward
from layerkeep.calling.sampling import Sample
from layerkeep.kinds import kind_of, likelihood_under_a_new_head, objective_of
from layerkeep.kinds.classifier import class_names
from layerkeep.kinds.stand_ins import StandIns
from layerkeep.layers import LayerSpec
from layerkeep.system.checks import check_count
from layerkeep.system.progress import tracked
from layerkeep.writing.rows import Rows

_PASSAGES, _SAMPLES = 64, 1000
# Each layer takes a pass of its own, so these are fewer.
_PASSAGES_BY_LAYER, _SAMPLES_BY_LAYER = 8, 128
# With no data the checks give the verdict, and take most of the time.
_BRIEF_PASSAGES, _BRIEF_PASSAGES_BY_LAYER = 16, 2
_NEAR_EXAMPLES = 3


@torch.inference_mode(False)
def audit(
    base: nn.Module,
    tuned: nn.Module,
    data: Iterable[Batch] | None = None,
    *,
    tokenizer: Any = None,
    prompts: Rows | None = None,
    label_column: str | None = None,
    new: Rows | None = None,
    checks: bool = True,
    tasks: Sequence[str] = (),
    task_samples: int | None = None,
    classes: Sequence[str] | None = None,
    samples: int | None = None,
    layers: LayerSpec = "block",
    eigenvalues: bool = False,
    seed: int = 0,
    forward: Forward | None = None,
    likelihood: str | None = None,
) -> Audit:
    """Find what `tuned` has lost of what `base` could do, and its drift. Neither model is changed.

    Args:
        base: The model before the fine-tuning.
        tuned: The model after it: a whole one, or a PEFT model.
        data: Batches of old inputs, best ones that the base was not trained on. Labels are optional.
            Without data, a language model writes its own, and an embedder of text gets general ones.
        tokenizer: Lets a language model answer and write, and shows tokens as text.
        prompts: Your own for a language model, with or without answers: texts, conversations, mappings, a
            `Dataset` or a file's path. Without `data`, the drift is measured on the base's answers to them.
        label_column: The key by which `prompts` are grouped into abilities.
        new: The new task's batches, or for a language model its rows in any of those forms. Inputs near them
            are added, since that is where answers are lost.
        checks: Whether a language model answers the checks that ship with layerkeep.
        tasks: Names of benchmarks in lm-evaluation-harness, or paths of its YAML files.
        task_samples: How many questions of each of those are asked; by default all.
        classes: The names of a classifier's outputs; by default those in its configuration.
        samples: How many to draw: by default 64 passages of text or 1,000 other samples. A language model
            answers 512 of `prompts`. After the checks, it writes only 16 passages.
        layers: "module", "block", "stage", or {name: [module or parameter name patterns]}.
        eigenvalues: Also find each layer's top Hessian eigenvalue. That needs labels, and takes far longer.
        seed: For the draw, and for the text that is written.
        forward: (model, batch) -> outputs, for any other call or to select a head.
        likelihood: As in `Keeper.consolidate`. A stock model needs none. Any other's row for each sample is
            read as "categorical" where there are no labels, unless it looks like an embedding.

    Examples:
        Only the second layer is changed, so all of the drift is its own.

        >>> import copy, torch
        >>> base = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 3))
        >>> tuned = copy.deepcopy(base)
        >>> tuned[1].weight.data *= 2
        >>> found = audit(base, tuned, [torch.randn(50, 4)], layers="module")
        >>> found.layers == {"0": 0, "1": found.drift}
        True
    """
    update = update_between(base, tuned, eigenvalues)
    likelihood = likelihood or (None if forward else likelihood_under_a_new_head(base))
    kind = kind_of(update.base, likelihood)
    for name, count in (("samples", samples), ("task_samples", task_samples)):
        check_count(name, 1 if count is None else count)
    wishes = Wishes(checks, prompts, label_column, tasks, task_samples, samples, seed)
    words = words_of(update.base, kind, tokenizer if forward is None else None, wishes)
    near, new = rows_and_batches(new, kind, words)
    answers = asked(update.base, update.model, words, near, wishes) if words else Answers()

    is_brief = bool(answers.marks) and checks and data is None and prompts is None and samples is None
    samples = samples or (_BRIEF_PASSAGES if is_brief else _PASSAGES if kind.writes_text else _SAMPLES)
    is_generated = data is None or isinstance(data, StandIns)
    is_near = data is None and new is not None
    if data is None:
        data = answers.of_base or kind.stand_in(update.base, tokenizer, samples, seed, new)
    before, sample = inputs.drawn(update.base, data, samples, seed, forward, likelihood)
    after = objective_of(update.model, forward, before.likelihood)

    def compared(sample: Sample, source: Source) -> tuple[SideBySide, list[Change], list[Example]]:
        shown_by = getattr(update.base, "tokenizer", None) if tokenizer is None else tokenizer
        both = SideBySide(before, after, kind, shown_by, classes or class_names(update.model), source)
        with measuring(update.base), measuring(update.model):
            for chunk in tracked(sample, f"Comparing the models on {sample.size} inputs"):
                both.add(chunk)
            return both, *both.worst(sample)

    kind = kind_of(update.base, before.likelihood)
    both, changes, examples = compared(sample, "near" if is_near else "unlabelled" if is_generated else "own")
    drift, interval = both.drift()
    marks = [*answers.marks, *chain(*both.marks.values())]
    if kind.reads_rows:  # one token after a passage is no answer
        examples = list(answers.examples)
    if new is not None and not (is_near or near):
        made = kind.stand_in(update.base, tokenizer, samples, seed, new)
        beside, _, more = compared(
            inputs.drawn(update.base, made, samples, seed, forward, before.likelihood)[1], "near"
        )
        marks += chain(*beside.marks.values())
        examples += [replace(each, ability=NEAR, index=None) for each in more[:_NEAR_EXAMPLES]]

    passages = _BRIEF_PASSAGES_BY_LAYER if is_brief else _PASSAGES_BY_LAYER
    few = sample.part(0, passages if kind.writes_text else _SAMPLES_BY_LAYER)
    found = by_layer.layers_of(update, after, few, layers)
    alone = by_layer.drifts_alone(update, after, few, found, seed)
    total = sum(alone.values())
    return Audit(
        abilities=abilities_in(marks),
        totals=totals_in(marks),
        examples=examples,
        tasks=answers.scores,
        drift=drift,
        likelihood=str(before.likelihood),
        neighbours=both.neighbours.kept(),
        interval=interval,
        samples=len(both.changes),
        self_generated=is_generated,
        layers={name: drift * (own / total) if total else 0.0 for name, own in alone.items()},
        alone=alone,
        moved={layer.name: by_layer.distance(update, layer) for layer in found},
        eigenvalues=by_layer.eigenvalues_of(update, after, few, found, seed) if eigenvalues else None,
        changes=changes,
        accuracy=both.accuracy() if kind.score == "accuracy" and not is_generated else None,
        perplexity=both.perplexity() if kind.score == "perplexity" and not is_generated else None,
    )
