"""Synaptic Intelligence (Zenke et al. 2017): the loss that each weight removed, over its squared move."""

import torch

from layerkeep.protection.importances.registry import FinishedTask, importance
from layerkeep.protection.path_integrals import ParameterSteps, finished_sums
from layerkeep.protection.terms import Term, corner, grown

_DAMPING = 0.1


def _record(steps: ParameterSteps) -> None:
    steps.running(steps.sums.start, steps.before, torch.clone)
    torch._foreach_addcmul_(
        steps.running(steps.sums.path, steps.before, torch.zeros_like), steps.gradients, steps.way_back()
    )


@importance("si", default_strength=1.0, needs_data=False, record_step=_record)
def synaptic_intelligence(finished: FinishedTask) -> list[Term]:
    values = {}
    for name, path in finished_sums(finished.paths.path, finished.parameters).items():
        start = finished.paths.start[name].to(path)
        moved = corner(finished.parameters[name].detach(), start.shape) - start
        values[name] = path.clamp(min=0) / (grown(moved, torch.zeros_like(path)).square() + _DAMPING)
    return finished.diagonal_terms(values)
