"""Bottleneck adapters beside the MLP of each block of a vision transformer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from layerkeep.system.errors import LayerkeepError

_SCALE = 0.1
_DROPOUT = 0.1
# The norm whose input is the residual after attention, in timm and DINOv2 and in Transformers' ViT.
_NORMS_BEFORE_MLP = ("norm2", "layernorm_after")


class Adapter(nn.Module):
    """It starts at zero, so a new adapter leaves the backbone as it was."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank), nn.Linear(rank, width)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, residual: Tensor) -> Tensor:
        change: Tensor = self.up(functional.dropout(self.down(residual).relu(), _DROPOUT, self.training))
        return _SCALE * change


class AdaptedBackbone(nn.Module):
    """A frozen network with several sets of adapters, of which the set `active` is applied."""

    def __init__(self, network: nn.Module, sets: int, rank: int) -> None:
        super().__init__()
        blocks = _blocks(network)
        self.network = network.requires_grad_(False)
        self.depth = len(blocks)
        self.sets = nn.ModuleList(
            nn.ModuleList(Adapter(norm.normalized_shape[-1], rank) for _, norm in blocks) for _ in range(sets)
        )
        self.active = 0
        self._residuals: list[Tensor] = []
        for depth, (block, norm) in enumerate(blocks):
            norm.register_forward_pre_hook(self._note_residual)
            block.register_forward_hook(partial(self._add_adapter, depth))

    def adapters(self, index: int) -> Sequence[Adapter]:
        """One set, shallow to deep."""
        return [module for module in self.sets[index].children() if isinstance(module, Adapter)]

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.network(images)
        return features

    def _note_residual(self, _norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._residuals[:] = inputs[:1]

    def _add_adapter(self, depth: int, _block: nn.Module, _inputs: Any, output: Any) -> Any:
        change = self.adapters(self.active)[depth](self._residuals.pop())
        if isinstance(output, tuple):
            return (output[0] + change.view_as(output[0]), *output[1:])
        return output + change.view_as(output)


def _normalises_after(block: nn.Module) -> bool:
    """As timm's ResPostBlock, which registers its MLP before the norm that follows it."""
    order = [name for name, _ in block.named_children()]
    return "mlp" in order and "norm2" in order and order.index("mlp") < order.index("norm2")


def _blocks(network: nn.Module) -> list[tuple[nn.Module, nn.LayerNorm]]:
    blocks = [
        (block, norm)
        for block in network.modules()
        for norm in (getattr(block, each, None) for each in _NORMS_BEFORE_MLP)
        if isinstance(norm, nn.LayerNorm) and not _normalises_after(block)
    ]
    if not blocks:
        raise LayerkeepError(
            "Adapters need a vision transformer whose blocks normalise before their MLP. "
            "Choose a ViT or DINOv2 as model.source."
        )
    return blocks
