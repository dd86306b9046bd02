"""The order in which a forward pass first computes with each parameter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class _UseRecorder(TorchFunctionMode):
    # Module hooks would miss loose parameters and those that a parent reads directly.
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.unseen = {id(parameter): name for name, parameter in parameters.items()}
        self.ranks: dict[str, int] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        first = result[0] if type(result) is tuple and result else result
        if isinstance(first, Tensor):  # reading a dtype or a shape is no use
            self._record([*args, *kwargs.values()])
        return result

    def _record(self, values: Iterable[object]) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._record(value)
            elif id(value) in self.unseen:
                self.ranks[self.unseen.pop(id(value))] = len(self.ranks)


def order_of_use(parameters: Mapping[str, Tensor], run: Callable[[], object] | None) -> dict[str, int]:
    """The rank of each parameter that `run` uses. Without a trace, the order of registration."""
    recorder = _UseRecorder(parameters)
    if run is not None:
        with recorder:
            run()
    return recorder.ranks or {name: rank for rank, name in enumerate(parameters)}
