"""Steps that are not a plain `optimizer.step()` are protected, or refused."""

import pytest
import torch
import torch.nn.functional as F
from keeper_cases import assert_identical, consolidated, perceptron, task, train, weights_of
from keeper_oracles import stored
from tiny_language_models import with_lora
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


def backward(model):
    model.zero_grad()
    inputs, targets = task(1)[0]
    F.cross_entropy(model(inputs), targets).backward()


SECOND = {
    "fused": lambda model: torch.optim.AdamW(model[0].parameters(), fused=True),
    "on the same weights": lambda model: torch.optim.RMSprop(model[4].parameters()),
}


@pytest.mark.parametrize("kind", SECOND)
def test_a_second_optimizer_is_refused_at_its_first_step(kind):
    model = perceptron()
    optimizer = torch.optim.SGD(model[4].parameters(), 0.01)
    with consolidated(model).attach(optimizer):
        train(model, optimizer, task(1), 2)
        with pytest.raises(lk.LayerkeepError, match="outside the attached optimizer"):
            SECOND[kind](model).step()


def test_optimizers_of_unprotected_weights_raise_no_alarm_and_no_hook_is_left():
    model, critic, hooks = perceptron(), perceptron(), len(_global_optimizer_post_hooks)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with consolidated(model).attach(optimizer):
        train(model, optimizer, task(1), 6)
        train(critic, torch.optim.Adam(critic.parameters()), task(1), 2)
    assert len(_global_optimizer_post_hooks) <= hooks


@pytest.mark.parametrize(("stepped", "cause"), [(False, "never called"), (True, "outside the attached")])
def test_updates_by_hand_are_refused(stepped, cause):
    model = perceptron()
    optimizer = torch.optim.SGD(model[4].parameters(), 0.1)
    with (
        pytest.raises(lk.LayerkeepError, match=rf"'0\.weight'.*{cause}"),
        consolidated(model).attach(optimizer),
    ):
        for _ in range(3):
            backward(model)
            model[0].weight.data -= model[0].weight.grad
            if stepped:
                optimizer.step()


def test_weights_that_are_only_loaded_give_no_error():
    model = perceptron()
    with (
        pytest.warns(lk.LayerkeepWarning, match="never called"),
        consolidated(model).attach(torch.optim.Adam(model.parameters())),
    ):
        model[0].reset_parameters()


class Wrapper(torch.optim.Optimizer):
    """As SAM is usually written, with a step of its own and a way around it."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = torch.optim.Adam(self.param_groups, 0.01)

    def second_step(self):
        self.base_optimizer.step()

    def step(self):
        self.second_step()


@pytest.mark.parametrize("method", ["step", "second_step"])
@pytest.mark.parametrize("is_inner_attached", [False, True])
def test_a_wrapper_is_protected_through_the_optimizer_inside(method, is_inner_attached):
    model, plain = perceptron(), perceptron()
    wrapper, optimizer = Wrapper(model.parameters()), torch.optim.Adam(plain.parameters(), 0.01)
    attached = wrapper.base_optimizer if is_inner_attached else wrapper
    with consolidated(model).attach(attached), consolidated(plain).attach(optimizer):
        for _ in range(6):
            for network, step in ((model, getattr(wrapper, method)), (plain, optimizer.step)):
                backward(network)
                step()
    assert_identical(weights_of(model), weights_of(plain))


def test_a_subclass_of_adam_with_a_state_of_its_own_gets_the_penalty_gradient():
    class SignDescent(torch.optim.Adam):
        @torch.no_grad()
        def step(self):
            for value in self.param_groups[0]["params"]:
                self.state[value]["sign"] = value.grad.sign()
                value.sub_(value.grad.sign(), alpha=0.01)

    model = perceptron()
    optimizer = SignDescent(model.parameters())
    with consolidated(model, importance="l2", strength=1e3).attach(optimizer):
        train(model, optimizer, task(1), 20)
    assert (model[0].weight - perceptron()[0].weight).abs().max() < 0.03


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adam])
def test_groups_that_maximize_end_where_minimising_does(kind):
    def trained(maximize):
        model = perceptron()
        keeper = lk.Keeper(model)
        keeper.consolidate(task(0), probes=4)
        groups = [{"params": model[:4].parameters()}, {"params": model[4].parameters(), "maximize": maximize}]
        optimizer = kind(groups, 0.01)
        with keeper.attach(optimizer):
            for _ in range(5):
                backward(model)
                for value in model[4].parameters() if maximize else ():
                    value.grad.neg_()
                optimizer.step()
        return weights_of(model)

    torch.testing.assert_close(trained(True), trained(False))


@pytest.mark.parametrize("importance", ["si", "rwalk"])
def test_a_path_that_maximizes_gives_the_importance_of_one_that_minimises(importance):
    def measured(sign):
        model, (inputs, targets) = perceptron(), task(0)[0]
        keeper = lk.Keeper(model, importance=importance)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, maximize=sign < 0)
        with keeper.attach(optimizer):
            for _ in range(3):
                model.zero_grad()
                (sign * F.cross_entropy(model(inputs), targets)).backward()
                optimizer.step()
        keeper.consolidate()
        return stored(keeper)

    assert_identical(measured(-1), measured(1))


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD])
@pytest.mark.parametrize("probes", [0, 4])
def test_sparse_gradients_end_where_dense_ones_do(kind, probes):
    data = [(torch.arange(8).unsqueeze(1), torch.arange(8) % 3)]

    def trained(is_sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(8, 3), nn.Flatten()).double()
        keeper = lk.Keeper(model, importance="l2", strength=0.5)
        keeper.consolidate(data, probes=probes)
        model[0].sparse = is_sparse
        if kind is torch.optim.SparseAdam and not is_sparse:
            optimizer = torch.optim.Adamax(model.parameters(), 0.02)  # Adam itself would be pulled implicitly
        else:
            optimizer = kind(model.parameters(), 0.02 if kind is torch.optim.SparseAdam else 0.5)
        with keeper.attach(optimizer):
            train(model, optimizer, data, 100 if kind is torch.optim.SparseAdam else 10)
        return model[0].weight

    tolerance = 0.02 if kind is torch.optim.SparseAdam else 1e-8
    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=tolerance)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make",
    [lambda: with_lora(perceptron(), target_modules=["0", "2"]), lambda: torch.jit.script(perceptron())],
)
def test_lbfgs_with_probes_holds_an_adapter_and_a_scripted_model(make):
    def drift(strength):
        keeper = lk.Keeper(model := make(), strength=strength)
        keeper.consolidate(task(0), probes=8)
        optimizer = torch.optim.LBFGS(
            [value for value in model.parameters() if value.requires_grad], max_iter=6
        )

        def closure():
            model.zero_grad()
            (loss := F.cross_entropy(model(task(1)[0][0]), task(1)[0][1])).backward()
            return loss

        with keeper.attach(optimizer):
            optimizer.step(closure)
        return keeper.forecast().total

    assert drift(10) < 0.2 * drift(0)
