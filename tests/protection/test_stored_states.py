"""States that earlier releases wrote. Neither the files in tests/fixtures nor these figures may change.

Each of format 1 holds two consolidated tasks, and was saved in the middle of a third under Adam.
"""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from keeper_cases import divergence, train
from safetensors.numpy import load_file
from tiny_language_models import llama, train_under, written_by
from torch import nn

import layerkeep as lk

FIXTURES = Path(__file__).parents[1] / "fixtures"
PENALTIES = {"kronecker": 0.3194707, "si": 0.1579853, "rwalk": 0.8355123}
every_fixture = pytest.mark.parametrize("importance", PENALTIES)


def fixture(importance):
    return FIXTURES / f"state-format-1-{importance}.safetensors"


def network():
    """For inputs [samples, 4, 3, 3], with weights that owe nothing to a random generator."""
    convolution = nn.Conv2d(4, 4, 2, groups=2)
    model = nn.Sequential(convolution, nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(torch.arange(parameter.numel()).add(number).sin().view_as(parameter) / 2)
    return model


def cell_projectors(vectors):
    cells = [np.outer(vector, vector) for vector in vectors.T]
    return cells + [np.eye(len(vectors)) - sum(cells)] * (len(cells) < len(vectors))


def penalty_by_the_documented_format(path, weights, layer_weights):
    """From docs/reference/state-format.md, without layerkeep."""
    tensors = load_file(path)
    document, total = json.loads(tensors["layerkeep.document"].tobytes()), 0.0
    for term in document["terms"]:
        name, *bias = term["parameters"]
        centre, values = tensors.get(f"centre/{name}", tensors[f"anchor/{name}"]), tensors[f"values/{name}"]
        if term["block"] is None:
            energy = np.sum(values * (weights[name] - centre) ** 2)
        else:
            parts = np.moveaxis(weights[name], 1, -1), *(weights[key] for key in bias)
            moves = np.concatenate([part.reshape(*centre.shape[:2], -1) for part in parts], 2) - centre
            energy = sum(
                values[group, row, column] * np.sum((left @ move @ right) ** 2)
                for group, move in enumerate(moves)
                for row, left in enumerate(cell_projectors(tensors[f"left/{name}"][group]))
                for column, right in enumerate(cell_projectors(tensors[f"right/{name}"][group]))
            )
        layer = next(layer["name"] for layer in document["layers"] if name in layer["parameters"])
        total += document["settings"]["strength"] * layer_weights[layer] * (energy / 2 + term["offset"])
    return total


@every_fixture
def test_format_1_opens_and_gives_its_penalty(importance):
    model = network()
    keeper = lk.Keeper.load(fixture(importance), model)
    assert (keeper.tasks, keeper.strength, keeper.schedule) == (("first", "second"), 2, lk.Geometric(4))
    assert keeper.penalty().item() == pytest.approx(PENALTIES[importance], rel=1e-5)
    weights = {name: value.detach().numpy() for name, value in model.named_parameters()}
    expected = penalty_by_the_documented_format(fixture(importance), weights, {"0": 1, "4": 0.25})
    assert expected == pytest.approx(PENALTIES[importance], rel=1e-5)


def test_format_1_gives_its_forecast():
    assert lk.Keeper.load(fixture("kronecker"), network()).forecast().total == pytest.approx(
        0.4369523, rel=1e-5
    )


@every_fixture
def test_format_1_goes_on_with_its_unfinished_task(importance):
    model, data = network(), [(torch.randn(8, 4, 3, 3), torch.randint(3, (8,)))]
    keeper, optimizer = lk.Keeper.load(fixture(importance), model), torch.optim.Adam(model.parameters())
    # SI and RWalk would refuse this without the steps in the file.
    keeper.consolidate(data)
    assert keeper.tasks == ("first", "second", "task 3")
    with keeper.attach(optimizer):
        model(data[0][0]).sum().backward()
        optimizer.step()
    assert 0 < keeper.penalty() < torch.inf
    assert not model[1].running_mean.any()


def adapted_network():
    """With an adapter on its last layer, whose weights owe nothing to a random generator either."""
    model = peft.get_peft_model(network(), peft.LoraConfig(r=2, target_modules=["4"]))
    with torch.no_grad():
        for number, value in enumerate(value for value in model.parameters() if value.requires_grad):
            value.copy_(torch.arange(value.numel()).add(number).cos().view_as(value) / 8)
    return model


def test_format_2_gives_its_penalty_and_its_measured_drift_and_goes_on():
    """It holds an adapter's curvature and probes, and was saved under a budget in the middle of a task."""
    model, path = adapted_network(), FIXTURES / "state-format-2-adapter.safetensors"
    keeper, tensors = lk.Keeper.load(path, model), load_file(path)
    assert (keeper.tasks, keeper.budget, keeper.distillation) == (("first",), 0.01, 0.5)

    def part(name):
        return tensors[f"adapter/{name}/base_model.model.4"]

    def dense(side):
        vectors, values = part(f"{side}.vectors"), part(f"{side}.values")
        return sum(value * cell for value, cell in zip(values, cell_projectors(vectors), strict=False))

    update = model.base_model.model[4].get_delta_weight("default").detach().numpy()
    change = update - part("anchor.up") @ part("anchor.down")
    energy = np.trace(change.T @ dense("outputs") @ change @ dense("inputs")) / 2
    assert keeper.strength * energy > 0
    with torch.no_grad():
        assert keeper.penalty().item() == pytest.approx(keeper.strength * energy, rel=1e-4)
        inputs, before = (
            torch.tensor(tensors[f"probes/0/measuring/0/{key}"]) for key in ("batch.0", "outputs")
        )
        drift = divergence(before, model.eval()(inputs))
    assert keeper.forecast().total == pytest.approx(drift, rel=1e-4)
    optimizer = torch.optim.Adam([value for value in model.parameters() if value.requires_grad], 0.01)
    with keeper.attach(optimizer):
        train(model, optimizer, [(torch.randn(8, 4, 3, 3), torch.randint(3, (8,)))], 10)
    assert keeper.forecast().total < drift


def near_new_rows():
    model = llama()
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(torch.arange(parameter.numel()).add(number).sin().view_as(parameter) / 2)
    return model, written_by(model, 12, near=["w5 w6 w7", "w8 w9"])


def test_format_3_opens_its_locked_probes_for_the_same_rows_and_goes_on():
    """It has no quadratic, and was saved as shared in the middle of a task."""
    (model, text), path = near_new_rows(), FIXTURES / "state-format-3-locked.safetensors"
    with pytest.warns(lk.LayerkeepWarning, match="locked"):
        public = lk.Keeper.load(path, model).state_dict()
    keeper = lk.Keeper(model)
    keeper.resume({name: torch.tensor(value) for name, value in load_file(path).items()}, key=text.key)
    counts = [
        sum(len(value) for name, value in state.items() if name.endswith("batch.0"))
        for state in (public, keeper.state_dict())
    ]
    assert counts == [6, 12]
    assert keeper.forecast().total < 1e-5 < keeper.state_dict()["progress/squared_norms/task"].min()
    train_under(keeper, model, steps=2)
    assert keeper.forecast().total > 1e-4
