"""One chunk's forward and backward pass, recorded so that it can be differentiated again and again."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from layerkeep.calling.batches import Batch
from layerkeep.calling.objective import Objective
from layerkeep.calling.prediction import Prediction
from layerkeep.curvature.hessian.fast_convolution import FastConvolutions
from layerkeep.curvature.hessian.plain_operators import plain_operators
from layerkeep.system.errors import LayerkeepError


def summed_loss(
    objective: Objective, batch: Batch, fast: bool, under_hooks: bool = False
) -> tuple[Tensor, Prediction]:
    """The sum of the batch's losses, and what they were taken of."""
    with ExitStack() as stack:
        stack.enter_context(plain_operators(objective.model))
        if fast:
            stack.enter_context(FastConvolutions(under_hooks))
        prediction = objective.predict(batch)
    return prediction.losses().sum(), prediction


def derivatives(value: Tensor, parameters: Mapping[str, Tensor], **options: Any) -> dict[str, Tensor]:
    """`torch.autograd.grad` by name, without the parameters that `value` does not depend on."""
    if not value.requires_grad:
        return {}
    parts = torch.autograd.grad(value, list(parameters.values()), allow_unused=True, **options)
    return {name: part for name, part in zip(parameters, parts, strict=True) if part is not None}


class GradientGraph:
    """The gradient of a summed loss as a function of the parameters, without its values."""

    def __init__(self, loss: Tensor, parameters: Mapping[str, Tensor]) -> None:
        gradients = derivatives(loss, parameters, create_graph=True)
        self.reached = set(gradients)
        """The parameters that the loss depends on."""
        # Holding the tensors would cost a copy of the model for each chunk.
        self._edges = {
            name: get_gradient_edge(part) for name, part in gradients.items() if part.requires_grad
        }

    def product(self, direction: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The rows `wanted` of the Hessian times `direction`. Rows of zeros are left out."""
        names = [name for name in direction if name in self._edges]
        if not names:
            return {}
        rows = torch.autograd.grad(
            [self._edges[name] for name in names],
            list(wanted.values()),
            [direction[name] for name in names],
            retain_graph=True,
            allow_unused=True,
        )
        return {name: row for name, row in zip(wanted, rows, strict=True) if row is not None}

    def refuse_once_differentiable(self) -> None:
        """Such a function cuts the graph without an error, and the products would be wrong."""
        waiting: list[Node] = [edge.node for edge in self._edges.values()]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            if node.name() == "torch::autograd::Error":
                raise LayerkeepError(
                    "The model uses an autograd function marked once_differentiable, so it has no Hessian. "
                    "Switch that operator to its plain PyTorch implementation while profiling."
                )
            following = {after for after, _ in node.next_functions if after is not None} - seen
            seen |= following
            waiting += following
