"""Scoring every model on a repair's front, and timing the repair against plain training steps."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import layerkeep as lk
from layerkeep.repairing.candidates import Candidates

TUNINGS = Path("runs/benchmarks/repair")


def watched_repair(
    base: nn.Module, tuned: nn.Module, score: Callable[[nn.Module], dict], plain_steps: Iterator, **options
) -> dict:
    """One default repair. Its solve is what `steps=0` does, so that is timed up to its last model.

    The clock stops after each model, for its score and for one of `plain_steps`. So the repair and the steps
    that it is counted in meet the same load on the machine.
    """
    scores, fronts, seconds, step_seconds, add = [], [], {}, [], Candidates.add
    next(plain_steps)  # the first also sets up the optimizer
    start = time.process_time()

    def add_and_score(candidates: Candidates, stage: str, *arguments):
        nonlocal start
        point, paused = add(candidates, stage, *arguments), time.process_time()
        seconds[stage] = round(paused - start, 1)
        next(plain_steps)
        step_seconds.append(time.process_time() - paused)
        with torch.no_grad():
            scores.append(score(candidates._update.model.eval()))
        start += time.process_time() - paused
        return point

    with mock.patch.object(Candidates, "add", add_and_score):
        lk.repair(base, tuned, report=fronts.append, **options)
    seconds = {"solve": seconds["solve"], "whole": round(time.process_time() - start, 1)}
    points = fronts[0].to_dict()["front"]
    with torch.no_grad():
        scores.insert(0, score(tuned.eval()))
    return {
        "front": [point | own for point, own in zip(points, scores, strict=True)],
        "seconds": seconds | {"step": round(statistics.fmean(step_seconds), 4)},
    }


def trained_once(name: str, model: nn.Module, steps: Iterator) -> None:
    """Train `model` by running through `steps`, or load what an earlier run trained."""
    path = TUNINGS / f"{name}.safetensors"
    if not path.exists():
        list(steps)
        frozen = {
            key for key, value in model.named_parameters(remove_duplicate=False) if not value.requires_grad
        }
        weights = {key: value.contiguous() for key, value in model.state_dict().items() if key not in frozen}
        TUNINGS.mkdir(parents=True, exist_ok=True)
        save_file(weights, path)
    model.eval().load_state_dict(load_file(path), strict=False)
