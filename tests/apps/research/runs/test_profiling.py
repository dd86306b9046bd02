import pytest
import torch
from run_folders import interrupt, outcome, run
from tiny_recipes import class_recipe, tiny_recipe
from torch.nn import functional

import layerkeep as lk
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.runner import run_recipe


def test_a_profile_is_of_the_task_just_learned_and_covers_a_frozen_backbone():
    changes = {"data.scenario": "task", "method.name": "frozen", "model.hidden": [4]}
    experiment = Experiment(class_recipe(changes | {"profile": {"after": [2], "samples": 500}}), device="cpu")
    experiment.advance()
    experiment.advance()
    model, samples = experiment.model, experiment.stream.tasks[1].train
    assert not any(weight.requires_grad for weight in model.backbone.parameters())
    inputs, labels = samples.batch(torch.arange(len(samples)), torch.device("cpu"))
    features = functional.pad(model.backbone(inputs), (0, 1), value=1)
    head = torch.cat([model.heads[1].weight, model.heads[1].bias[:, None]], 1).detach()
    hessian = torch.autograd.functional.hessian(
        lambda flat: functional.cross_entropy(features @ flat.view_as(head).T, labels), head.flatten()
    )
    ((learned, profile),) = experiment.results().profiles.items()
    assert (learned, list(profile["eigenvalues"])) == (2, ["backbone", "heads.1"])
    assert profile["eigenvalues"]["heads.1"] == pytest.approx(
        torch.linalg.eigvalsh(hessian)[-1].item(), rel=0.01
    )


def test_profiles_change_no_result_and_survive_a_resume(tmp_path):
    plain = {"protection": {"importance": "fisher", "samples": 16}}
    recipe = tiny_recipe(plain | {"profile": {"after": [0, 1, 3], "samples": 8}})
    results = run(recipe, tmp_path / "unbroken")
    assert list(results.profiles) == [0, 1, 3]
    assert results.test == run_recipe(tiny_recipe(plain), device="cpu").test
    interrupt(recipe, tmp_path / "broken")
    run(recipe, tmp_path / "broken")
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")


def test_joint_training_is_profiled_at_its_end():
    recipe = tiny_recipe({"method.name": "joint", "profile.samples": 8})
    assert list(run_recipe(recipe, device="cpu").profiles) == [3]


@pytest.mark.parametrize(
    ("table", "message"), [({"after": [4]}, "task 4 of 3"), ({"layers": "blok"}, "block")]
)
def test_a_mistake_is_met_before_training(table, message):
    with pytest.raises(lk.LayerkeepError, match=message):
        Experiment(tiny_recipe({"profile": table}), device="cpu")


def test_a_task_of_one_class_is_left_out():
    recipe = class_recipe({"data.increment": 1, "profile": {"after": [1, 2], "samples": 8}})
    with pytest.warns(lk.LayerkeepWarning, match="Task 1 has one class"):
        assert list(run_recipe(recipe, device="cpu").profiles) == [2]
