import itertools
import math

import pytest
import torch
from tiny_recipes import tiny_recipe
from torch.nn import functional

import layerkeep as lk
from layerkeep.apps.research.runs.arguments import build_optimizer, build_scheduler
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.runner import run_recipe
from layerkeep.system.devices import choose_device
from layerkeep.training.loop import DivergedError, train

SPLIT = {"data.stream": "split", "data.tasks": 5}


def run(overrides=None):
    return run_recipe(tiny_recipe(overrides), device="cpu")


def test_the_seed_alone_decides_the_numbers():
    first = run({"protection.importance": "fisher"})
    torch.manual_seed(123)
    state = torch.get_rng_state()
    again = run({"protection.importance": "fisher"})
    assert torch.equal(torch.get_rng_state(), state)
    assert (first.test, first.validation) == (again.test, again.validation)
    assert first.test != run({"protection.importance": "fisher", "seed": 1}).test


@pytest.mark.parametrize(
    "protection", [{}, {"importance": "fisher"}, {"importance": "si", "strength": 10}], ids=str
)
def test_protection_halves_forgetting_and_leaves_the_first_task_alone(protection):
    longer = {"training.steps": 60}
    plain, protected = run(longer).test, run(longer | {"protection": protection}).test
    assert protected.accuracy_matrix[0] == plain.accuracy_matrix[0]
    assert plain.forgetting > 0.1
    assert protected.forgetting < plain.forgetting / 2
    assert protected.average_accuracy > plain.average_accuracy


def test_the_matrix_holds_the_models_accuracy_on_each_split():
    experiment = Experiment(tiny_recipe(SPLIT | {"data.scenario": "task"}), device="cpu")
    experiment.advance()
    experiment.advance()
    results = experiment.results()
    for split in ("test", "validation"):
        expected = []
        for head, task in zip(experiment.model.heads, experiment.stream.tasks[:2], strict=False):
            samples = getattr(task, split)
            inputs, labels = samples.batch(torch.arange(len(samples)), experiment.device)
            expected.append(
                (head(experiment.model.backbone(inputs)).argmax(1) == labels).double().mean().item()
            )
        assert getattr(results, split).accuracy_matrix[1] == [*expected, None, None, None]
    assert results.test.forward_transfer is None


def test_a_shared_head_is_also_measured_one_task_ahead():
    scores = run({"data.validation": 0}).test
    assert [sum(value is not None for value in row) for row in scores.accuracy_matrix] == [2, 3, 3]
    assert abs(scores.forward_transfer) < 0.15


def test_a_frozen_backbone_forgets_nothing_and_still_learns_its_heads():
    scores = run(SPLIT | {"data.scenario": "task", "method.name": "frozen"}).test
    assert scores.forgetting == scores.backward_transfer == 0
    assert scores.average_accuracy > 0.85


@pytest.mark.parametrize("scenario", ["task", "domain", "class"])
def test_joint_training_learns_all_tasks_at_once(scenario):
    scores = run(SPLIT | {"data.scenario": scenario, "method.name": "joint", "training.steps": 80}).test
    assert min(scores.accuracy_matrix[-1]) > 0.85
    assert scores.forgetting is None


def test_joint_training_scores_each_sample_on_its_own_head():
    experiment = Experiment(
        tiny_recipe(SPLIT | {"data.scenario": "task", "method.name": "joint"}), device="cpu"
    )
    samples = experiment.method.samples(0)
    inputs, labels = samples.batch(torch.randperm(len(samples))[:20], experiment.device)
    losses = [
        functional.cross_entropy(experiment.model(image[None], [int(label) // 2])[0], label % 2)
        for image, label in zip(inputs, labels, strict=True)
    ]
    torch.testing.assert_close(experiment.method.loss(0, (inputs, labels)), torch.stack(losses).mean())


def test_new_classes_displace_the_old_and_a_penalty_alone_gets_a_warning():
    *old, newest = run(SPLIT | {"data.scenario": "class", "training.steps": 60}).test.accuracy_matrix[-1]
    assert newest > 0.9 and sum(old) / 4 < 0.3
    with pytest.warns(lk.LayerkeepWarning, match="penalty alone"):
        Experiment(tiny_recipe(SPLIT | {"data.scenario": "class", "protection": {}}))


@pytest.mark.parametrize("model", ["small-cnn", "medium-cnn"])
def test_the_cnns_learn_under_the_default_keeper(model):
    overrides = {"model": {"name": model}, "data.scenario": "task", "data.tasks": 2, "training.lr": 0.02}
    scores = run(SPLIT | overrides | {"training.batch_size": 32, "protection.samples": 100}).test
    assert scores.average_accuracy > 0.7


def test_divergence_is_an_error_not_a_result():
    with pytest.raises(DivergedError, match=r"Lower training\.lr"):
        run({"training.lr": 1e20})


def test_the_loop_follows_a_cosine_for_exactly_its_steps():
    weight = torch.nn.Parameter(torch.zeros(()))
    settings = tiny_recipe({"training.lr_decay": "cosine", "training.momentum": 0}).training
    optimizer, reported = build_optimizer([{"params": [weight]}], settings), []
    scheduler = build_scheduler(optimizer, settings, 13)
    train(
        optimizer, scheduler, lambda _: -weight, itertools.count(), 13, lambda step, _: reported.append(step)
    )
    assert weight.item() == pytest.approx(
        sum(0.05 * math.cos(math.pi * step / 26) ** 2 for step in range(13))
    )
    assert reported == [10, 13]


def test_a_step_decay_drops_the_rate_tenfold_for_the_end_of_a_task():
    weight = torch.nn.Parameter(torch.zeros(()))
    overrides = {"training.lr_decay": "step", "training.lr_drop_at": 0.8, "training.momentum": 0}
    settings = tiny_recipe(overrides).training
    optimizer = build_optimizer([{"params": [weight]}], settings)
    train(optimizer, build_scheduler(optimizer, settings, 10), lambda _: -weight, itertools.count(), 10)
    assert weight.item() == pytest.approx(8 * 0.05 + 2 * 0.005)


@pytest.mark.parametrize(("name", "kind"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_the_adams_take_momentum_as_their_first_beta(name, kind):
    overrides = {"training.optimizer": name, "training.momentum": 0.5, "training.weight_decay": 0.1}
    groups = [{"params": [torch.nn.Parameter(torch.zeros(1))]}]
    optimizer = build_optimizer(groups, tiny_recipe(overrides).training)
    assert type(optimizer) is kind
    assert (optimizer.defaults["betas"], optimizer.defaults["weight_decay"]) == ((0.5, 0.999), 0.1)


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(2, True, "cuda:0"), (0, True, "mps"), (0, False, "cpu")]
)
def test_the_fastest_device_present_is_chosen(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device() == torch.device(expected)
    with pytest.raises(lk.LayerkeepError, match=f"Choose from: auto, {expected}"):
        choose_device("cuda:2")
