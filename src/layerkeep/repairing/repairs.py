"""`layerkeep.repair`: keep an update where the new task needs it, and take it back elsewhere."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from layerkeep.assessing import inputs
from layerkeep.assessing.update import Update
from layerkeep.calling.batches import Batch
from layerkeep.calling.objective import Forward
from layerkeep.kinds import kind_of
from layerkeep.repairing import settings
from layerkeep.repairing.candidates import Candidates
from layerkeep.repairing.distillation import Distillation
from layerkeep.repairing.front import Front, Point, best_within, default_choice
from layerkeep.repairing.old_inputs import old_inputs, recorded, split
from layerkeep.system.checks import check_count, checked_number
from layerkeep.system.computed import same_values
from layerkeep.system.errors import LayerkeepError, warn


@torch.inference_mode(False)
def repair(
    base: nn.Module,
    tuned: nn.Module,
    *,
    new: Iterable[Batch],
    old: Iterable[Batch] | None = None,
    tokenizer: Any = None,
    budget: float | None = None,
    strength: float | None = None,
    steps: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    forward: Forward | None = None,
    likelihood: str | None = None,
    report: Callable[[Front], object] | None = print,
    in_place: bool = False,
) -> nn.Module:
    """A copy of `tuned` that does the new task about as well, and acts more like `base` on old inputs.

    A solve for each layer comes first, and then a short distillation from the two models. By default the
    result is the best trade between the two, on samples that are held out. An adapter stays an adapter of the
    same rank. The given models are not changed.

    Args:
        base: The model before the fine-tuning.
        tuned: The model after it: a whole one, or a PEFT model with a LoRA or DoRA adapter.
        new: Batches of the new task's inputs. A classifier's need no labels.
        old: Batches of old inputs. They need no labels, and need not be the base's training data.
            Without them, a stock model gets stand-ins near the new ones, as under `KeeperCallback()`.
        tokenizer: For stand-ins that are text.
        budget: In place of that trade, keep as much of the new task as this drift allows, in nats.
        strength: In place of that trade, weigh the old inputs by this against the new ones.
        steps: Of the distillation: by default 48. With 0 there is only the solve,
            which needs no backward pass and far less memory.
        samples: How many to draw of each kind. By default 96 new and 160 old passages, or 512 other samples.
        seed: For the draws, and for the text that is written.
        forward: (model, batch) -> outputs, for any other call or to select a head.
        likelihood: As in `audit`.
        report: Is given the front, which prints as a table and has `to_dict()`. None keeps quiet.
        in_place: Let the result share the frozen weights of `tuned`, so that an adapter's base is in memory
            only once. Merging the adapter of either model then changes both.

    Examples:
        The new inputs use only the first two columns, so the update to the others is taken back.

        >>> import copy, torch
        >>> base = torch.nn.Linear(4, 3, bias=False)
        >>> tuned = copy.deepcopy(base)
        >>> tuned.weight.data += 0.1 * torch.eye(3, 4)
        >>> new, old = (torch.randn(64, 4) * torch.tensor(used) for used in ([1, 1, 0, 0], [0, 0, 1, 1]))
        >>> repaired = repair(base, tuned, new=[new], old=[old], steps=0, report=None)
        >>> repaired(new).allclose(tuned(new), atol=1e-3), repaired(old).allclose(base(old), atol=1e-3)
        (True, True)
    """
    budget, strength = _checked_aim(budget, strength)
    for name, count, least in (("steps", steps, 0), ("samples", samples, 2)):
        if count is not None:
            check_count(name, count, least)
    update = Update(base, tuned)
    if all(same_values(update.before[name], value) for name, value in update.after.items()):
        raise LayerkeepError("The tuned model equals the base, so there is nothing to repair. Check the two.")
    writes_text = kind_of(update.base, likelihood).writes_text
    sizes = settings.FOR_TEXT if writes_text else settings.FOR_OTHERS
    steps = sizes.steps if steps is None else steps

    new_count, old_count = samples or sizes.new_samples, samples or sizes.old_samples
    objective, sample = inputs.drawn(update.model, new, new_count, seed, forward, likelihood)
    new_held_out, new_fitted = split("new", sample)
    before = old_inputs(update.base, old, sample, tokenizer, old_count, seed, forward, objective.likelihood)

    candidates = Candidates(update, objective, new_held_out, before.held_out, seed)
    solved = candidates.add_solutions(new_fitted, before.fitted, (strength,) if strength else sizes.solved)
    if steps:
        stages = (strength,) if strength else settings.DISTILLED
        start = next(point for point in solved if point.strength == stages[0])
        update.load(update.after.items())
        # Where there are few rows, each may be the only one that teaches its fact.
        taught = sample if writes_text and sample.size < new_count else new_fitted
        targets = recorded(objective, taught, seed), before.targets()
        distillation = Distillation(update, objective, *targets, sizes, seed)
        trained = distillation.run(candidates.weights(start), stages, steps)
        for stage, receipts in [(stage, candidates.stored(weights)) for stage, weights in trained]:
            candidates.add("distilled", stage, receipts)

    chosen = _choose(candidates, budget, strength)
    if report:
        report(Front(candidates.points, chosen, str(objective.likelihood)))
    return update.finished(candidates.weights(chosen), in_place)


def _checked_aim(budget: float | None, strength: float | None) -> tuple[float | None, float | None]:
    if budget is not None and strength is not None:
        raise LayerkeepError("A budget sets the strength by itself. Give budget or strength, not both.")
    return (
        None if budget is None else checked_number("budget", budget, positive=True),
        None if strength is None else checked_number("strength", strength, positive=True),
    )


def _choose(candidates: Candidates, budget: float | None, strength: float | None) -> Point:
    points = candidates.points
    if strength is not None:
        return min(points[1:], key=lambda point: point.loss + strength * point.drift)
    if budget is not None:
        candidates.add_scaled_to(budget)
        if (chosen := best_within(points, budget)) is None:
            raise LayerkeepError(
                f"No repair meets the budget of {budget:g} nats. The least drift was "
                f"{min(point.drift for point in points):.3g}; new classes or tokens always cause some. "
                "Raise the budget."
            )
        return chosen
    if (chosen := default_choice(points)) is points[0]:
        warn(
            "Every repair gave up more on the new task than it took back on the old inputs, so the result "
            "equals the tuned model. To trade anyway, give a budget or a strength.",
            stacklevel=4,
        )
    return chosen
