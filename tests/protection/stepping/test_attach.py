import copy

import pytest
import torch
from keeper_oracles import trainable
from torch import nn

import layerkeep as lk
from layerkeep.protection.stepping.pulls import blocks

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9),
    "nesterov": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.8, nesterov=True),
    "dampened": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, dampening=0.5),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.02, betas=(0.9, 0.98)),
    "adamw": lambda parameters: torch.optim.AdamW(
        parameters, 0.02, betas=(0.9, 0.98), weight_decay=0, amsgrad=True
    ),
}


@pytest.fixture(autouse=True)
def _wait_between_pulls(monkeypatch):
    """As in a model of real size."""
    monkeypatch.setattr(blocks, "_FEWEST_WEIGHTS_TO_WAIT", 0)


class Quadratic:
    """Linear regression on an old and a new task."""

    def __init__(self, importance, strength):
        self.model = nn.Linear(4, 3).double()
        self.keeper = lk.Keeper(self.model, importance=importance, strength=strength)
        old = torch.randn(40, 4).double() @ torch.randn(4, 4).double() + 1
        self.keeper.consolidate([old], likelihood="gaussian")
        self.inputs = torch.randn(40, 4).double() * torch.tensor([0.5, 1, 1, 2])
        self.targets = self.inputs @ torch.randn(4, 3).double() + 1

    def loss(self):
        return 0.5 * (self.model(self.inputs) - self.targets).square().sum(1).mean()

    def flat(self):
        return torch.cat([value.detach().flatten() for value in trainable(self.model).values()])

    def minimiser(self):
        """One Newton step on loss + penalty, which is exact for a quadratic."""
        parameters = list(trainable(self.model).values())

        def derivative(value):
            parts = torch.autograd.grad(value, parameters, create_graph=True)
            return torch.cat([part.flatten() for part in parts])

        gradient = derivative(self.loss() + self.keeper.penalty())
        hessian = torch.stack([derivative(element) for element in gradient])
        return self.flat() - torch.linalg.solve(hessian, gradient).detach()

    def train(self, optimizer, steps, scheduler=None, until=None):
        with self.keeper.attach(optimizer):
            for _ in range(steps):
                optimizer.zero_grad()
                self.loss().backward()
                optimizer.step()
                if scheduler:
                    scheduler.step()
                if until is not None and self.flat().dist(until) < 2e-5:
                    return


@pytest.mark.parametrize("importance", ["kronecker", "fisher"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("strength", [0.3, 30, 1e8])
def test_reaches_the_minimiser_of_the_penalty(importance, optimizer, strength):
    problem = Quadratic(importance, strength)
    expected = problem.minimiser()
    problem.train(OPTIMIZERS[optimizer](problem.model.parameters()), 700, until=expected)
    torch.testing.assert_close(problem.flat(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("importance", ["kronecker", "fisher"])
def test_follows_groups_and_a_scheduler(importance):
    problem = Quadratic(importance, 1)
    expected = problem.minimiser()
    groups = [
        {"params": [problem.model.weight]},
        {"params": [problem.model.bias], "lr": 0.05, "momentum": 0.5},
    ]
    optimizer = torch.optim.SGD(groups, 0.02, momentum=0.9)
    problem.train(optimizer, 600, torch.optim.lr_scheduler.StepLR(optimizer, 250, 0.5))
    torch.testing.assert_close(problem.flat(), expected, rtol=0, atol=1e-4)
    assert [group["lr"] for group in optimizer.param_groups] == [0.005, 0.0125]


def test_a_bias_frozen_later_stays_put_while_its_weight_finds_the_minimiser():
    problem = Quadratic("kronecker", 1)
    bias = problem.model.bias.requires_grad_(False).clone()
    expected = problem.minimiser()
    problem.train(OPTIMIZERS["momentum"](problem.model.parameters()), 500)
    torch.testing.assert_close(problem.flat(), expected, rtol=0, atol=1e-4)
    assert torch.equal(problem.model.bias, bias)


@pytest.mark.parametrize("importance", ["kronecker", "fisher"])
@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_strength_zero_is_plain_training(importance, optimizer):
    problem = Quadratic(importance, 0)
    plain = copy.deepcopy(problem.model)
    problem.train(OPTIMIZERS[optimizer](problem.model.parameters()), 50)
    attached, problem.model = problem.flat(), plain
    stepper = OPTIMIZERS[optimizer](plain.parameters())
    for _ in range(50):
        stepper.zero_grad()
        problem.loss().backward()
        stepper.step()
    assert torch.equal(attached, problem.flat())


def test_another_optimizer_gets_the_gradient_of_the_penalty():
    problem = Quadratic("kronecker", 1)
    expected = problem.minimiser()
    optimizer = torch.optim.LBFGS(problem.model.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = problem.loss()
        loss.backward()
        return loss

    with problem.keeper.attach(optimizer):
        optimizer.step(closure)
    torch.testing.assert_close(problem.flat(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
@pytest.mark.parametrize("strength", [1e4, 1e12, 1e35])
def test_a_float32_network_is_held_at_any_strength(optimizer, strength):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    old, new, labels = torch.randn(300, 6), torch.randn(64, 6) + 1, torch.randint(3, (64,))
    before = model(old).detach()
    keeper = lk.Keeper(model, strength=strength)
    keeper.consolidate([old], likelihood="categorical")
    stepper = OPTIMIZERS[optimizer](model.parameters())
    with keeper.attach(stepper):
        for _ in range(200):
            stepper.zero_grad()
            nn.functional.cross_entropy(model(new), labels).backward()
            stepper.step()
    assert (model(old).softmax(1) - before.softmax(1)).abs().mean() < 0.01
