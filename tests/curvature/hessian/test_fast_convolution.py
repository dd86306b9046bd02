import pytest
import torch
import torch.nn.functional as F
from hessian_oracles import DenseHessian, attentive, convolutional, solved
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerkeep as lk
from layerkeep.calling.measuring import measuring
from layerkeep.calling.sampling import draw
from layerkeep.curvature.hessian import fast_convolution
from layerkeep.curvature.hessian.fast_convolution import FastConvolutions
from layerkeep.curvature.hessian.products import open_hessian
from layerkeep.kinds import objective_of
from layerkeep.layers import find_layers


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_like_stock(operator, *inputs, replaced=True):
    """The value, the gradient, and a Hessian product from each input in turn."""

    def derivatives(output):
        gradients = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
        products = [
            torch.autograd.grad(gradient, inputs, source.detach().cos(), retain_graph=True)
            for gradient, source in zip(gradients, inputs, strict=True)
        ]
        return output, gradients, products

    stock = operator(*inputs)
    with FastConvolutions():
        fast = operator(*inputs)
    assert (nodes(fast.grad_fn) != nodes(stock.grad_fn)) == replaced
    torch.testing.assert_close(derivatives(fast), derivatives(stock))


def nodes(node):
    return [] if node is None else [node.name(), *(nodes(after) for after, _ in node.next_functions)]


@given(
    axes=st.integers(1, 3),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    dilation=st.integers(1, 2),
    groups=st.integers(1, 2),
    bias=st.booleans(),
)
def test_convolution(axes, kernel, stride, padding, dilation, groups, bias):
    convolve = [F.conv1d, F.conv2d, F.conv3d][axes - 1]
    inputs = random(2, 2, *[6] * axes), random(4, 2 // groups, *[kernel] * axes), *[random(4)] * bias
    assert_like_stock(
        lambda *parts: convolve(*parts, stride=stride, padding=padding, dilation=dilation, groups=groups),
        *inputs,
    )


def test_the_output_can_be_changed_in_place():
    assert_like_stock(lambda *parts: F.conv2d(*parts).relu_(), random(2, 2, 4, 5), random(3, 2, 2, 3))


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 4), (3, 2)])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (3, 3, 1), (7, 2, 3), (2, 5, 2)]
)
@pytest.mark.parametrize("channels", [3, 24])
def test_convolution_on_maps_smaller_than_the_kernel(size, kernel, stride, padding, channels):
    inputs = random(2, 2, *size), random(channels, 2, kernel, kernel)
    assert_like_stock(lambda x, w: F.conv2d(x, w, stride=stride, padding=padding), *inputs)


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("settings", [{"padding": 1}, {"padding": 2, "dilation": 2}, {"stride": 2}])
def test_a_wide_convolution_on_few_positions_is_a_matrix_product(axes, settings):
    def convolve(*parts):
        return [F.conv1d, F.conv2d, F.conv3d][axes - 1](*parts, **settings).relu_()

    inputs = random(3, 2, *[2] * axes), random(32, 2, *[2] * axes), random(32)
    assert_like_stock(convolve, *inputs)
    with FastConvolutions():
        assert "MmBackward0" in str(nodes(convolve(*inputs).grad_fn))


def test_a_frozen_wide_convolution_in_half_precision_is_widened():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.Conv2d(2, 16, 3, padding=1), nn.Tanh(), nn.Flatten()
    ).bfloat16()
    model[1].requires_grad_(False)
    x, y = torch.randn(4, 1, 1, 2).bfloat16(), torch.randint(32, (4,))
    found = lk.profile(model, [(x, y)], layers="module", tolerance=1e-4).eigenvalues
    assert found == pytest.approx(DenseHessian(model.float(), x.float(), y, "module").eigenvalues(), rel=1e-3)


def test_convolution_down_to_one_position_of_one_sample():
    assert_like_stock(F.conv2d, random(1, 2, 3, 3), random(8, 2, 3, 3), random(8))


def test_calls_that_are_not_covered_go_to_the_stock_operator():
    x, kernel = random(2, 2, 5), random(2, 2, 3)
    assert_like_stock(lambda x, w: F.conv1d(x, w, padding="same"), x, kernel, replaced=False)
    assert_like_stock(F.conv1d, random(2, 5), kernel, replaced=False)


@pytest.mark.parametrize("network", [convolutional, attentive])
def test_whole_products_match_the_dense_hessian_on_either_path(network):
    model, x, y, dense = solved(network)
    model, x = model.double(), x.double() if x.is_floating_point() else x
    vector = torch.randn(len(dense.matrix), dtype=torch.float64)
    direction = {layer: vector[span] for layer, span in dense.spans.items()}
    for fast in (True, False):
        sample = draw([(x, y)], None, 0)
        with (
            measuring(model),
            open_hessian(objective_of(model), sample, find_layers(model), fast=fast) as hessian,
        ):
            torch.testing.assert_close(
                torch.cat(hessian.product(direction, list(direction))), dense.matrix @ vector
            )
            assert hessian.fast == fast


@pytest.mark.parametrize("failing", ["_Branch.forward", "_Branch.backward"])
def test_the_stock_operators_take_over_if_a_fast_one_fails(monkeypatch, failing):
    calls = []

    def fail(*_):
        calls.append(failing)
        raise RuntimeError("unforeseen")

    function, method = failing.split(".")
    monkeypatch.setattr(getattr(fast_convolution, function), method, fail)
    model, x, y, dense = solved(convolutional)
    assert lk.profile(model, [(x, y)]).eigenvalues == pytest.approx(dense.eigenvalues(), rel=0.01)
    assert len(calls) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_gives_the_same_result(reentrant):
    model, x, y = attentive()

    def forward(model, batch):
        return model[3:](checkpoint(model[1:3], model[0](batch[0]), use_reentrant=reentrant))

    expected = lk.profile(model, [(x, y)]).eigenvalues
    assert lk.profile(model, [(x, y)], forward=forward).eigenvalues == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("samples", [4, 7])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_checkpoint_of_square_layers_is_not_replayed_into_the_wrong_operands(samples, frozen):
    # A replay is checked by shapes alone, and here a weight and the input look alike.
    first, second, third = (nn.Conv1d(4, 4, 3, padding=1) for _ in range(3))
    model = nn.Sequential(first, second, nn.Tanh(), third, nn.Flatten(), nn.Linear(12, 3))
    model[1:4].requires_grad_(not frozen)
    x, y = torch.randn(samples, 4, 3), torch.randint(3, (samples,))

    def forward(model, batch):
        return model[4:](checkpoint(model[1:4], model[0](batch[0]), use_reentrant=False))

    found = lk.profile(model, [(x, y)], forward=forward, layers="module", tolerance=1e-3).eigenvalues
    expected = DenseHessian(model, x, y, "module").eigenvalues()
    assert found == pytest.approx(expected, rel=1e-3)
