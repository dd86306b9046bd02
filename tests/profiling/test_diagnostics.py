import copy
import json
import math
import statistics
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hessian_oracles import DenseHessian, attentive, convolutional, perceptron, solved

import layerkeep as lk
from layerkeep.profiling.advice import advise


def norm_of_block(dense, one, other):
    return torch.linalg.matrix_norm(dense.block(one, other), 2).item()


@pytest.mark.parametrize(
    ("network", "layers"), [(convolutional, "block"), (attentive, "block"), (perceptron, "module")]
)
def test_coupling_matches_the_dense_hessian(network, layers):
    model, x, y, dense = solved(network, layers)
    s, names = dense.eigenvalues(), list(dense.layers)
    expected = {
        (a, b): norm_of_block(dense, a, b) / math.sqrt(s[a] * s[b])
        for index, a in enumerate(names)
        for b in names[index + 1 :]
    }
    profile = lk.profile(model, [(x, y)], layers=layers, coupling="all")
    assert profile.coupling == pytest.approx(expected, rel=0.01)
    kappa = max(s.values()) / min(s.values())
    assert profile.kappa_eff == pytest.approx(kappa / (1 + max(expected.values()) * (len(s) - 1)), rel=0.02)
    adjacent = lk.profile(model, [(x, y)], layers=layers, coupling="adjacent").coupling
    assert adjacent == pytest.approx({pair: expected[pair] for pair in pairwise(names)}, rel=0.01)
    assert "for other pairs" in " ".join(str(profile).split())


def test_the_trace_is_within_its_stated_error():
    model, x, y, dense = solved(convolutional)
    profile = lk.profile(model, [(x, y)], proxies=True)
    for layer in dense.layers:
        exact = dense.block(layer).diagonal().mean().item()
        assert abs(profile.mean_trace[layer] - exact) < 3 * profile.mean_trace_error[layer] < exact


def test_the_mean_fisher_matches_closed_form_and_a_loop():
    # At p = ½ a logistic model's squared gradient is x² / 4, whichever label is drawn.
    line = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(line.weight)
    data = [(torch.tensor([[1.0, 3.0]]), torch.tensor([1]))]
    assert lk.profile(line, data, proxies=True).mean_fisher == {"linear": pytest.approx((1 + 9) / 8)}

    model, x, y = perceptron()
    profile = lk.profile(
        model, [(x, y)], proxies=True, loss=lambda a, b: F.cross_entropy(a, b, reduction="none")
    )
    for layer, found in profile.mean_fisher.items():
        own = list(model.get_submodule(layer).parameters())
        gradients = [
            torch.autograd.grad(F.cross_entropy(model(a), b), own) for a, b in zip(x, y, strict=True)
        ]
        squares = torch.cat([part.flatten() for parts in gradients for part in parts]).square()
        assert found == pytest.approx(squares.mean().item(), rel=1e-4)


def test_the_spread_over_disjoint_subsets_is_reported():
    model, x, y = perceptron(200)
    seen = []

    def forward(model, batch):
        seen.append(batch)
        return model(batch[0])

    profile = lk.profile(model, [(x, y)], samples=32, batches=3, forward=forward)
    subsets = [batch for batch in seen if len(batch[0]) == 32]
    assert len(torch.cat([inputs for inputs, _ in subsets]).unique(dim=0)) == 96
    expected = [DenseHessian(model, *batch).eigenvalues() for batch in subsets]
    for layer, spread in profile.spread.items():
        values = [found[layer] for found in expected]
        assert profile.eigenvalues[layer] == pytest.approx(statistics.mean(values), rel=0.01)
        assert spread == pytest.approx(statistics.stdev(values) / statistics.mean(values), abs=0.005)
    assert "rank stability" in str(profile)
    assert lk.profile(model, [(x, y)], samples=32).spread is None


def test_comparing_profiles():
    comparison = lk.compare_profiles(
        {
            "start": {"a": 1.0, "b": 2.0, "c": 3.0, "new head": 0.0},
            "task 1": {"a": 3.0, "b": 2.0, "c": 1.0},
            "task 2": {"a": 8.0, "b": 2.0, "c": 5.0, "new head": 4.0},
        }
    )
    expected = {("start", "task 1"): -1, ("start", "task 2"): -0.5, ("task 1", "task 2"): 0.5}
    assert comparison.rank_correlations == pytest.approx(expected)
    assert comparison.rank_stability == pytest.approx(-1 / 3)
    assert comparison.spread == pytest.approx({"a": math.sqrt(13) / 4, "b": 0, "c": 2 / 3})
    assert comparison.to_dict()["kappa"] == {"start": 3, "task 1": 3, "task 2": 4}
    assert str(comparison).splitlines()[-3].split() == ["dominant", "c", "a", "a"]
    with pytest.raises(lk.LayerkeepError, match="share no layer"):
        lk.compare_profiles({"one": {"a": 1.0}, "other": {"b": 1.0}})


@pytest.mark.parametrize(
    ("eigenvalues", "kappa_eff", "expected"),
    [
        ([3, 2, 1, 1], None, "unlikely to help. Use Uniform()"),
        ([256, 64, 16, 4, 1], None, "fits. Try Geometric(alpha=2)"),
        ([256, 64, 16, 4, 1], 1.5, "expect a small gain at most"),
        ([1, 4, 16, 64, 256], None, "Geometric(alpha=0.5)"),
        ([100, 100, 1, 1, 1, 1], None, "Step(after=2, weight=0.1)"),
        ([1, 50, 2, 90, 1, 3], None, "Measured(beta=0.5)"),
        ([5, 0], None, "nothing to weigh"),
    ],
)
def test_advice_follows_the_profiles_shape(eigenvalues, kappa_eff, expected):
    named = {str(index): value for index, value in enumerate(eigenvalues)}
    assert expected in advise(named, {name: int(name) + 1 for name in named}, kappa_eff)


def trained_on_other_labels(model, x, y, rate):
    updated = copy.deepcopy(model).eval()
    optimizer = torch.optim.SGD(updated.parameters(), rate)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(updated(x), (y + 1) % 3).backward()
        optimizer.step()
    return updated


@pytest.mark.parametrize("network", [convolutional, attentive])
def test_an_update_matches_the_dense_hessian(network):
    model, x, y, dense = solved(network)
    updated = trained_on_other_labels(model.eval(), x, y, 0.1)
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        analysis = lk.analyze_update(model, updated, [(x, y)])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    delta = torch.cat([(updated.get_parameter(n) - model.get_parameter(n)).flatten() for n in dense.names])
    delta = delta.detach().double()
    parts = {layer: delta[span] for layer, span in dense.spans.items()}
    terms = {layer: (part @ dense.block(layer) @ part).item() / 2 for layer, part in parts.items()}
    quadratic, s = (delta @ dense.matrix @ delta).item() / 2, dense.eigenvalues()
    sizes = {(a, b): s[a] if a == b else norm_of_block(dense, a, b) for a in parts for b in parts}
    bounds = {(a, b): size * (parts[a].norm() * parts[b].norm()).item() / 2 for (a, b), size in sizes.items()}
    forgetting = (F.cross_entropy(updated(x), y) - F.cross_entropy(model(x), y)).item()
    assert analysis.measured == pytest.approx(forgetting, rel=1e-3)
    assert analysis.linear == pytest.approx((dense.gradient @ delta).item(), rel=1e-3)
    assert analysis.quadratic == pytest.approx(quadratic, rel=1e-3)
    assert analysis.layer_terms == pytest.approx(terms, rel=1e-3)
    assert analysis.block_diagonal_share == pytest.approx(sum(terms.values()) / quadratic, rel=1e-3)
    assert analysis.bound == pytest.approx(sum(bounds[a, a] for a in parts), rel=0.01)
    assert analysis.coupled_bound == pytest.approx(sum(bounds.values()), rel=0.01)
    assert json.loads(json.dumps(analysis.to_dict(), allow_nan=False))["bound"] == analysis.bound
    assert "bound with coupling" in str(analysis)


def test_the_trust_region_ends_where_the_quadratic_fails():
    # The loss w² + w⁴ from w = 0 to 1: the quadratic t² is 25% low from t = ½ on.
    line = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(line.weight)
    analysis = lk.analyze_update(
        line,
        {"weight": torch.ones(1, 1)},
        [(torch.ones(1, 1), torch.zeros(1))],
        loss=lambda outputs, _: outputs**2 + outputs**4,
        scales=[0.1, 0.45, 0.55, 1e30],
    )
    assert analysis.scaled == pytest.approx({t: t**2 + t**4 for t in (0.1, 0.45, 0.55, 1)} | {1e30: math.inf})
    assert analysis.trust_region == 0.45


def test_an_update_that_cannot_be_analysed_is_named():
    model, x, y = convolutional()
    with pytest.raises(lk.LayerkeepError, match="deepcopy"):
        lk.analyze_update(model, model.state_dict(), [(x, y)])
    with pytest.raises(lk.LayerkeepError, match=r"no parameter '0\.weight'"):
        lk.analyze_update(model, perceptron()[0], [(x, y)])


def test_the_whole_forgetting_includes_changed_statistics():
    model, x, y = convolutional()
    updated = trained_on_other_labels(model, x, y, 0.1)
    updated.train()(3 * x)
    analysis = lk.analyze_update(model, updated, [(x, y)], coupling=False)
    before, after = (torch.nn.functional.cross_entropy(each.eval()(x), y).item() for each in (model, updated))
    assert analysis.whole == pytest.approx(after - before, rel=1e-4) != analysis.measured
