"""A language model's default strength follows the length of the first gradient."""

import pytest
import torch
from tiny_language_models import adam, counting, llama, protected, with_lora

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


def step_with_norms(keeper, model, *norms):
    optimizer = adam(model)
    with keeper.attach(optimizer):
        for norm, tokens in zip(norms, counting(len(norms)), strict=True):
            optimizer.zero_grad()
            model(input_ids=tokens, labels=tokens).loss.backward()
            gradients = [value.grad for value in model.parameters() if value.grad is not None]
            torch._foreach_mul_(gradients, norm / torch.cat([each.flatten() for each in gradients]).norm())
            optimizer.step()


@pytest.mark.parametrize(
    ("norms", "strength"), [((10, 50), 3), ((1.01, 50), 0.3), ((0.2, 50), 0.3), ((0, 10), 3)]
)
def test_only_the_first_gradient_raises_it_and_only_if_it_was_not_clipped(norms, strength):
    model = with_lora(llama())
    keeper = protected(model)
    step_with_norms(keeper, model, *norms)
    assert keeper.strength == pytest.approx(strength, rel=1e-4)


def test_a_given_strength_stays():
    model = with_lora(llama())
    given, assigned = protected(model, strength=0.3), protected(model)
    assigned.strength = 0.3
    for keeper in given, assigned:
        step_with_norms(keeper, model, 10)
        assert keeper.strength == 0.3


def test_it_is_raised_once_whether_the_state_was_saved_before_or_after(tmp_path):
    model = with_lora(llama())
    keeper = protected(model)
    for number in range(2):
        keeper.save(tmp_path / str(number))
        keeper = lk.Keeper.load(tmp_path / str(number), model)
        step_with_norms(keeper, model, 10)
        assert keeper.strength == pytest.approx(3, rel=1e-4)


def test_resuming_takes_the_raised_default_without_a_warning():
    model = with_lora(llama())
    keeper, fresh = protected(model), protected(model)
    step_with_norms(keeper, model, 10)
    fresh.resume(keeper.state_dict())
    assert fresh.strength == keeper.strength > 1
