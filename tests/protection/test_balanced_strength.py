"""Near the new task, the KL term alone protects, and its strength follows the gradients."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny_language_models import counting, llama, trained_weights, written_by

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")

NEW = counting(3)


def protected(model, samples=24, **settings):
    keeper, text = lk.Keeper(model, **settings), written_by(model, samples, near=NEW)
    keeper.consolidate(text)
    return keeper, text


def flat_gradient(loss, model):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize(("strength", "scale"), [(None, 1), (3, 1), (None, 1000)])
def test_the_steps_are_those_of_the_formula_whatever_the_scale_of_the_loss(strength, scale):
    model = llama().double()
    base, (keeper, text) = copy.deepcopy(model), protected(model, samples=5, strength=strength)
    (batch,), optimizer = text.written, torch.optim.SGD(model.parameters(), 0.05 / scale)
    is_scored, squares = batch["labels"][:, 1:] >= 0, []
    assert len(is_scored) == 4  # so every step takes all of them
    with keeper.attach(optimizer):
        for tokens in NEW:
            old, new = (
                each(input_ids=batch["input_ids"]).logits[:, :-1][is_scored] for each in (base, model)
            )
            drifts = F.kl_div(new.log_softmax(1), old.softmax(1), reduction="none").sum(1).clamp(min=0)
            kl = flat_gradient((drifts**1.5 / 1.5).mean(), model)
            task = flat_gradient(model(input_ids=tokens, labels=tokens).loss, model)
            squares.insert(0, task.norm().item() ** 2)
            length = np.average(squares, weights=0.95 ** np.arange(len(squares))) ** 0.5
            weight = (strength or 1) * 0.8 * length / (kl.norm() + 1e-3)
            expected = trained_weights(model) - 0.05 * (task + weight * kl)
            optimizer.zero_grad()
            (scale * model(input_ids=tokens, labels=tokens).loss).backward()
            optimizer.step()
            torch.testing.assert_close(trained_weights(model), expected, atol=2e-4, rtol=0)
    assert 0.05 * weight * kl.abs().max() > 2e-3


def test_a_step_without_any_gradient_moves_nothing():
    model = llama()
    keeper, optimizer, before = (
        protected(model)[0],
        torch.optim.SGD(model.parameters(), 1),
        trained_weights(model),
    )
    with keeper.attach(optimizer):
        (0 * model(input_ids=NEW[0], labels=NEW[0]).loss).backward()
        optimizer.step()
    assert torch.equal(trained_weights(model), before)


@pytest.mark.parametrize(
    ("settings", "has_curvature"),
    [({}, False), ({"importance": "kronecker"}, True), ({"budget": 0.1}, True), ({"distillation": 0}, True)],
)
def test_curvature_is_measured_only_where_it_is_needed(settings, has_curvature):
    assert bool(protected(llama(), **settings)[0].structure) == has_curvature


def test_ordinary_data_afterwards_gets_curvature_and_is_not_stored():
    keeper, _ = protected(llama())
    keeper.consolidate([{"input_ids": tokens} for tokens in NEW])
    assert keeper.structure
    assert not any(name.startswith("probes/1") for name in keeper.state_dict())


def test_what_needs_a_quadratic_is_refused():
    model = llama()
    keeper, _ = protected(model)
    with pytest.raises(lk.LayerkeepError, match="importance='kronecker'"):
        keeper.penalty()
    with pytest.raises(lk.LayerkeepError, match="needs curvature"):
        keeper.budget = 0.1
    with pytest.raises(lk.LayerkeepError, match="no probes"):
        lk.Keeper(model, importance="probes").consolidate([{"input_ids": NEW[0]}])
