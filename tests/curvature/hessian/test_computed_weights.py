"""Weights that are computed from others, against a Hessian made from values of the loss alone."""

import itertools

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


@torch.no_grad()
def top_eigenvalue_by_differences(model, inputs, targets, step=1e-4):
    entries = [
        (value.view(-1), at)
        for value in model.parameters()
        if value.requires_grad
        for at in range(value.numel())
    ]
    hessian = torch.zeros(len(entries), len(entries)).double()
    for row, column in itertools.combinations_with_replacement(range(len(entries)), 2):
        for signs in itertools.product((1, -1), repeat=2):
            moves = list(zip((entries[row], entries[column]), signs, strict=True))
            for (weights, at), sign in moves:
                weights[at] += sign * step
            hessian[row, column] += signs[0] * signs[1] * F.cross_entropy(model(inputs), targets)
            for (weights, at), sign in moves:
                weights[at] -= sign * step
    return torch.linalg.eigvalsh(hessian, "U")[-1].item() / (4 * step**2)


def convolution():
    return nn.Sequential(nn.Conv2d(2, 2, (1, 2), bias=False), nn.Tanh(), nn.Flatten()).double()


def normalised(normalise, **options):
    model = convolution()
    normalise(model[0], **options)
    return model


def with_dora(model, name):
    config = peft.LoraConfig(r=1, lora_alpha=2, target_modules=[name], use_dora=True, init_lora_weights=False)
    return peft.get_peft_model(model, config).double()


MODELS = {
    "weight norm": lambda: normalised(parametrizations.weight_norm),
    "weight norm over the last axis": lambda: normalised(parametrizations.weight_norm, dim=3),
    "weight norm of the whole": lambda: normalised(parametrizations.weight_norm, dim=None),
    "weight norm by a hook": lambda: normalised(nn.utils.weight_norm),
    "spectral norm": lambda: normalised(parametrizations.spectral_norm),
    "dora on a convolution": lambda: with_dora(convolution(), "0"),
    "dora on a linear layer": lambda: with_dora(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), "1"),
}


def data():
    return torch.randn(8, 2, 1, 2).double(), torch.randint(2, (8,))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MODELS)
def test_s_is_that_of_the_true_loss(name):
    model, (inputs, targets) = MODELS[name]().eval(), data()
    profile = lk.profile(model, [(inputs, targets)], layers={"all": ["*"]}, tolerance=1e-5)
    expected = top_eigenvalue_by_differences(model, inputs, targets)
    assert profile.eigenvalues["all"] == pytest.approx(expected, rel=1e-3)


class SavedSlope(torch.autograd.Function):
    """A tanh whose backward function is right, but is a constant to autograd."""

    @staticmethod
    def forward(ctx, inputs):
        ctx.slope = 1 - inputs.tanh().square()
        return inputs.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


@pytest.mark.parametrize(
    "first",
    [
        lambda layer, x: F.linear(x, layer.weight / layer.weight.norm(dim=1, keepdim=True).detach()),
        lambda layer, x: F.linear(x, layer.weight / layer.weight.data.norm()).relu(),
        lambda layer, x: F.linear(x, layer.weight + (layer.weight.sign() - layer.weight).detach()),
        lambda layer, x: SavedSlope.apply(layer(x)),
    ],
    ids=["detached norm", "norm of the data", "straight through", "own backward"],
)
def test_a_wrong_second_derivative_is_named(first):
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.Linear(5, 3))
    batches = [(torch.randn(8, 4), torch.randint(3, (8,)))]
    with pytest.warns(lk.LayerkeepWarning, match=r"'0'.*finite differences"):
        lk.profile(model, batches, forward=lambda model, batch: model[1](first(model[0], batch[0])))


def test_a_wrong_second_derivative_is_named_among_many_kinks():
    first = nn.Conv2d(3, 16, 3, bias=False)
    stages = [
        part for _ in range(3) for part in (nn.ReLU(inplace=True), nn.MaxPool2d(2, 1), nn.Conv2d(16, 16, 3))
    ]
    model = nn.Sequential(first, *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))

    def forward(model, batch):
        return model[1:](F.conv2d(batch[0], first.weight / first.weight.norm().detach()))

    with pytest.warns(lk.LayerkeepWarning, match=r"'0'.*finite differences"):
        lk.profile(model, [(torch.randn(2, 3, 48, 48), torch.tensor([0, 1]))], forward=forward, tolerance=0.5)


def test_dora_under_a_checkpoint_is_named():
    def forward(model, batch):
        return checkpoint(model, batch[0], use_reentrant=False)

    with pytest.warns(lk.LayerkeepWarning, match="DoRA"):
        lk.profile(MODELS["dora on a linear layer"](), [data()], forward=forward)


@pytest.mark.parametrize("seed", range(6))
def test_kinks_and_dropout_raise_no_alarm_and_the_weights_stay(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)),
        *(
            nn.Conv2d(3, 4, 2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(),
            nn.Linear(4, 3),
        ),
    )
    before = [value.clone() for value in model.parameters()]
    inputs = torch.randn(2, 1, 16 * (seed + 1), 48).clamp(min=-(seed % 2))
    assert lk.profile(model, [(inputs, torch.tensor([0, 1]))]).kappa > 0
    assert all(map(torch.equal, before, model.parameters()))
