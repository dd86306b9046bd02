"""Weights that the importance cannot cover as they are: unfrozen or added later, or behind a closed gate."""

import copy

import peft
import pytest
import torch
from keeper_cases import OPTIMIZERS, both_forms, consolidated, divergence, joined, perceptron, task, train
from tiny_language_models import with_lora
from torch import nn

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")

OLD, NEW = task(0, 192, 64), task(1, 64)


def drift_of(model, keeper=None):
    """On old samples that the Keeper has not seen."""
    inputs, optimizer = joined(OLD[2:])[0], OPTIMIZERS["adam"](model)
    before = model(inputs).detach()
    handle = keeper and keeper.attach(optimizer)
    train(model, optimizer, NEW, 40)
    if handle:
        handle.remove()
    return divergence(before, model(inputs))


def with_only_the_head_consolidated(importance="kronecker", **options):
    model = perceptron(16)
    train(model, OPTIMIZERS["sgd"](model), OLD[:2], 30)
    model[:4].requires_grad_(False)
    keeper = lk.Keeper(model, importance=importance)
    keeper.consolidate(OLD[:2], **options)
    return model.requires_grad_(True), keeper


@both_forms
def test_layers_that_are_unfrozen_later_are_held_and_named_once(importance, tmp_path):
    model, keeper = with_only_the_head_consolidated(importance)
    free = drift_of(copy.deepcopy(model))
    with pytest.warns(lk.LayerkeepWarning, match=r"'0\.weight'.*frozen at consolidation.*held") as caught:
        assert drift_of(model, keeper) < 0.2 * free
    assert len(caught) == 1
    keeper.save(tmp_path / "state")
    assert lk.Keeper.load(tmp_path / "state", model).penalty() == keeper.penalty()
    keeper.consolidate(NEW)
    assert "0.weight" in keeper.structure


def test_with_probes_the_kl_term_protects_them():
    model, keeper = with_only_the_head_consolidated(probes=64)
    free = drift_of(copy.deepcopy(model))
    assert drift_of(model, keeper) < 0.4 * free
    assert "0.weight" not in keeper.structure


def test_a_run_in_which_nothing_can_be_protected_stops_before_its_first_step():
    model, keeper = with_only_the_head_consolidated()
    model[4].requires_grad_(False)
    before = model[0].weight.clone()
    with pytest.raises(lk.LayerkeepError, match="nothing that trains"):
        drift_of(model, keeper)
    assert torch.equal(model[0].weight, before)


class Gated(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.base, self.branch = perceptron().requires_grad_(False), perceptron(32)
        self.gates = nn.ParameterList(torch.zeros(shape, dtype=torch.float64) for shape in shapes)

    def forward(self, inputs):
        states = self.branch[:4](inputs)
        if len(self.gates) > 1:  # a second gated branch, inside the first
            states = states + self.gates[1] * self.branch[2](states)
        return self.base(inputs) + self.gates[0] * self.branch[4](states)


@both_forms
@pytest.mark.parametrize("shapes", [[()], [(3,)], [(), ()]], ids=["scalar", "vector", "nested"])
def test_a_branch_behind_a_closed_gate_is_protected(importance, shapes):
    model = Gated(shapes)
    free, keeper = drift_of(copy.deepcopy(model)), consolidated(model, OLD[:2], importance=importance)
    assert not any(gate.any() for gate in model.gates)
    assert drift_of(model, keeper) < 0.2 * free


def test_a_block_diagonal_adapter_is_protected():
    blocks = peft.tuners.lora.config.BdLoraConfig(target_modules_bd_a=["2"], nblocks=2)
    model = with_lora(perceptron(16), target_modules=["2"], use_bdlora=blocks)
    free = drift_of(copy.deepcopy(model))
    assert drift_of(model, consolidated(model, OLD[:2])) < 0.3 * free


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_measured_without_cudnn_which_has_no_derivative_in_eval_mode(layer):
    model, on_cudnn = layer(3, 2, batch_first=True), []
    model.register_forward_hook(lambda *_: on_cudnn.append(torch.backends.cudnn.enabled))
    data = [(torch.randn(6, 5, 3), torch.randint(2, (6,)))]
    lk.Keeper(model).consolidate(data, forward=lambda model, batch: model(batch[0])[0][:, -1])
    assert on_cudnn and not any(on_cudnn) and torch.backends.cudnn.enabled
