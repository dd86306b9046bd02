"""Untrained ResNets (He et al. 2016) of any width. At 64 they have torchvision's layout and names."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from layerkeep.models.classifier import Classifier

_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


class Residual(nn.Module):
    """`plan` gives each convolution's output channels, kernel size and stride."""

    def __init__(self, inputs: int, plan: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self.length, channels = len(plan), inputs
        for number, (outputs, kernel, stride) in enumerate(plan, start=1):
            self.add_module(f"conv{number}", _convolution(channels, outputs, kernel, stride))
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            channels = outputs
        stride = max(stride for _, _, stride in plan)
        self.downsample = nn.Sequential()
        if stride > 1 or channels != inputs:
            self.downsample.extend([_convolution(inputs, channels, 1, stride), nn.BatchNorm2d(channels)])

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs
        for number in range(1, self.length + 1):
            hidden = getattr(self, f"conv{number}")(hidden.relu() if number > 1 else hidden)
            hidden = getattr(self, f"bn{number}")(hidden)
        joined: Tensor = hidden + self.downsample(inputs)
        return joined.relu()


def resnet(name: str, input_channels: int, head_sizes: Sequence[int], width: int) -> Classifier:
    parts: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_convolution(input_channels, width, 7, 2),
        bn1=nn.BatchNorm2d(width),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    channels = width
    for stage, count in enumerate(_BLOCKS[name]):
        inner, blocks = width * 2**stage, []
        for block in range(count):
            stride = 2 if stage and not block else 1
            basic = [(inner, 3, stride), (inner, 3, 1)]
            bottleneck = [(inner, 1, 1), (inner, 3, stride), (4 * inner, 1, 1)]
            plan = basic if name == "resnet18" else bottleneck
            blocks.append(Residual(channels, plan))
            channels = plan[-1][0]
        parts[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    parts.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    return Classifier(nn.Sequential(parts), channels, head_sizes)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
