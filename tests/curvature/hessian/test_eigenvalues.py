import json

import pytest
import torch
import torch.nn.functional as F
from hessian_oracles import DenseHessian, attentive, convolutional, perceptron, solved
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import layerkeep as lk
from layerkeep.calling.measuring import measuring
from layerkeep.calling.sampling import draw
from layerkeep.curvature.hessian.eigensolvers import lanczos
from layerkeep.curvature.hessian.sensitivity import top_eigenvalues
from layerkeep.kinds import objective_of
from layerkeep.layers import Layer, find_layers


@pytest.mark.parametrize("layers", ["block", "module"])
@pytest.mark.parametrize("network", [convolutional, attentive, perceptron])
def test_eigenvalues_match_the_dense_hessian(network, layers):
    model, x, y, dense = solved(network, layers)
    expected = dense.eigenvalues()
    for seed in range(2):
        profile = lk.profile(model, [(x, y)], layers=layers, seed=seed)
        assert profile.eigenvalues == pytest.approx(expected, rel=0.01)
        assert max(profile.residuals.values()) <= 0.01
    assert list(profile.depths.values()) == list(range(1, len(expected) + 1))
    assert profile.kappa == pytest.approx(max(expected.values()) / min(expected.values()), rel=0.02)


@given(size=st.integers(1, 120), seed=st.integers(0, 1000), shift=st.floats(-30, 5))
def test_lanczos_finds_the_top_of_any_spectrum_and_reports_its_true_residual(size, seed, shift):
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(size, size, generator=generator, dtype=torch.float64)
    matrix = noise + noise.T + shift * torch.eye(size)
    start = torch.randn(size, generator=generator, dtype=torch.float64)
    solution = lanczos(lambda v, _: (matrix @ v, noise @ v), start, 1e-6, 500)
    assert solution.converged
    assert solution.value == pytest.approx(torch.linalg.eigvalsh(matrix)[-1].item(), rel=1e-6)
    error = (matrix @ solution.vector - solution.value * solution.vector).norm() / abs(solution.value)
    assert solution.residual == pytest.approx(error.item(), abs=1e-9)
    torch.testing.assert_close(solution.image, noise @ solution.vector)


def test_top_eigenpairs_match_the_dense_hessian():
    model, x, y, dense = solved(convolutional)
    profile = lk.profile(model, [(x, y)], top=3, tolerance=1e-4)
    for layer, names in dense.layers.items():
        block = dense.block(layer)
        assert profile.spectra[layer] == pytest.approx(
            torch.linalg.eigvalsh(block).flip(0)[:3].tolist(), rel=1e-3
        )
        vectors = torch.stack(
            [torch.cat([v[n].flatten() for n in names]) for v in profile.eigenvectors[layer]]
        )
        scaled = torch.tensor(profile.spectra[layer])[:, None] * vectors
        torch.testing.assert_close(
            vectors @ block.float(), scaled, atol=1e-3 * profile.eigenvalues[layer], rtol=0
        )
        torch.testing.assert_close(vectors @ vectors.T, torch.eye(3), atol=1e-4, rtol=0)


def test_repeated_eigenvalues_are_all_found():
    # Least squares with two outputs has the Hessian I₂ ⊗ XᵀX / n.
    x = torch.tensor([[2.0, 0.0], [0.0, 1.0]])
    profile = lk.profile(nn.Linear(2, 2, bias=False), [(x, torch.zeros(2, 2))], likelihood="gaussian", top=9)
    assert profile.spectra["linear"] == pytest.approx([2, 2, 0.5, 0.5], rel=1e-4)


def saddle(curvatures, **options):
    """A profile of the Hessian diag(curvatures)."""
    size = len(curvatures)
    data = [(torch.eye(size), size * torch.tensor(curvatures))]

    def loss(outputs, weights):
        return weights * outputs[:, 0] ** 2 / 2

    return lk.profile(nn.Linear(size, 1, bias=False), data, loss=loss, **options)


def test_the_largest_eigenvalue_is_not_the_largest_magnitude():
    assert saddle([-5.0, 2.0]).eigenvalues["linear"] == pytest.approx(2, rel=1e-4)


def test_a_concave_layer_is_named_and_leaves_kappa_undefined():
    profile = saddle([-5.0, -2.0])
    assert profile.eigenvalues["linear"] == pytest.approx(-2, rel=1e-4)
    assert profile.excluded == ("linear",)
    assert json.loads(json.dumps(profile.to_dict(), allow_nan=False))["kappa"] is None
    assert "Left out of κ" in str(profile)


def test_the_papers_power_iteration_finds_the_magnitude_and_says_so():
    assert saddle([5.0, -2.0, 1.0], method="power").eigenvalues["linear"] == pytest.approx(5, rel=1e-4)
    with pytest.warns(lk.LayerkeepWarning, match="did not converge"):
        profile = saddle([-5.0, 2.0], method="power")
    assert profile.eigenvalues["linear"] == pytest.approx(-5, rel=1e-4)


def test_a_loss_that_is_linear_in_a_layer_gives_zero():
    model, x, y = perceptron()
    profile = lk.profile(model, [(x, y)], loss=lambda outputs, _: outputs.sum(-1))
    expected = DenseHessian(model, x, y, loss=lambda outputs, _: outputs.sum(-1).mean()).eigenvalues()
    assert profile.eigenvalues == pytest.approx(expected, rel=0.01)
    assert profile.excluded == ("4",)


def test_regression_matches_the_dense_hessian():
    model, x, _ = perceptron()
    targets = 3 * torch.randn(len(x), 3)
    dense = DenseHessian(model, x, targets.double(), loss=lambda a, b: F.mse_loss(a, b) * 3 / 2)
    assert lk.profile(model, [(x, targets)]).eigenvalues == pytest.approx(dense.eigenvalues(), rel=0.01)


def test_the_entry_for_schedules_gives_zero_to_layers_that_are_frozen_or_gone():
    model, x, y = perceptron()
    expected = DenseHessian(model, x, y).eigenvalues() | {"0": 0.0, "gone": 0.0}
    layers = [*find_layers(model), Layer("gone", 3, ("gone.weight",))]
    model[0].requires_grad_(False)
    with measuring(model):
        found = top_eigenvalues(objective_of(model), draw([(x, y)], None, 0), layers, 0)
    assert found == pytest.approx(expected, rel=0.01)


def test_a_sample_that_dominates_only_the_lower_layer_is_not_missed():
    # The second sample is all but absent from the gradient and from the upper layer's curvature.
    model = nn.Sequential(nn.Linear(2000, 500, bias=False), nn.Linear(500, 1, bias=False))
    x = torch.eye(2, 2000) * torch.tensor([[1.0], [1.025]])
    with torch.no_grad():
        model[0].weight.zero_()[0, 0] = 1
        model[1].weight.fill_(1)
        targets = model(x) + torch.tensor([[0.1], [1e-4]])
    profile = lk.profile(model, [(x, targets)], likelihood="gaussian")
    assert profile.eigenvalues["0"] == pytest.approx(500 * 1.025**2 / 2, rel=1e-3)


def test_among_crowded_eigenvalues_a_faint_largest_one_is_still_found():
    spectrum = torch.tensor([1.04, 1.0, *torch.linspace(-1, 0.9, 200)], dtype=torch.float64)
    start = torch.ones_like(spectrum)
    start[0] = 0.02
    assert lanczos(lambda v, _: (spectrum * v, None), start, 0.01, 100).value == pytest.approx(1.04, rel=1e-3)


def test_a_loss_on_outputs_that_are_no_logits_matches_the_dense_hessian():
    model, x, y, dense = solved(perceptron)
    profile = lk.profile(
        model,
        [(x, y)],
        forward=lambda model, batch: {"scores": model(batch[0])},
        loss=lambda result, labels: F.cross_entropy(result["scores"], labels, reduction="none"),
    )
    assert profile.eigenvalues == pytest.approx(dense.eigenvalues(), rel=0.01)
