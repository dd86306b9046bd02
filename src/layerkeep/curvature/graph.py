"""One chunk's forward and backward pass, recorded so that it can be differentiated again and again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from layerkeep.batches import Batch
from layerkeep.curvature.fast_operators import FastOperators
from layerkeep.errors import LayerkeepError
from layerkeep.objective import Objective


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Fused attention and cuDNN's recurrent kernels have no second derivative, so do without them."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


class _DenseEmbeddings(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        return func(*args, **({**kwargs, "sparse": False} if func is F.embedding else kwargs))


def summed_loss(objective: Objective, batch: Batch, fast: bool) -> tuple[Tensor, int]:
    """The sum of the batch's losses, and the units that its mean divides by."""
    with ExitStack() as stack:
        stack.enter_context(_DenseEmbeddings())
        if fast:
            stack.enter_context(FastOperators())
        prediction = objective.predict(batch)
    return prediction.losses().sum(), prediction.units


class GradientGraph:
    """The gradient of a summed loss as a function of the parameters, without its values."""

    def __init__(
        self, loss: Tensor, parameters: Mapping[str, Tensor], total: dict[str, Tensor] | None
    ) -> None:
        """The gradient's values are added to `total`, for the parameters that the loss reaches."""
        self._edges = {}
        if not loss.requires_grad:
            return
        gradients = torch.autograd.grad(loss, list(parameters.values()), create_graph=True, allow_unused=True)
        for name, gradient in zip(parameters, gradients, strict=True):
            if gradient is None:
                continue
            if total is not None:
                total[name] = total[name] + gradient.detach() if name in total else gradient.detach()
            if gradient.requires_grad:
                # Holding the tensors would cost a copy of the model for each chunk.
                self._edges[name] = get_gradient_edge(gradient)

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
