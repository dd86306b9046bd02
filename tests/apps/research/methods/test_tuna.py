import copy

import pytest
import torch
from tiny_recipes import class_recipe
from torch.nn import functional

import layerkeep as lk
from layerkeep.apps.research.methods.tuna import fuse, most_certain, overlap
from layerkeep.apps.research.runs.experiment import Experiment


def tuna(vit, **settings):
    method = {"name": "tuna", "rank": 2} | settings
    overrides = {"model": vit, "method": method, "training.steps": 8, "training.weight_decay": 0.01}
    return Experiment(class_recipe(overrides | {"data.test_per_class": 4}), device="cpu")


def first_batch(experiment, task):
    return next(iter(experiment.batches(experiment.stream.tasks[task].train)))


def test_the_overlap_sums_absolute_products_of_columns():
    new = torch.tensor([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]])
    earlier = [torch.tensor([[1.0, -3.0], [1.0, 0.0], [0.0, 0.0]]), torch.tensor([[0.0, 0], [0, 0], [-5, 0]])]
    assert overlap(new, earlier).item() == 3 + 3 + 5


def test_fusion_takes_the_largest_magnitude_of_the_sums_sign():
    versions = torch.tensor([[1.0, -4.0, 3.0, 2.0], [2.0, 1.0, 3.0, -2.0], [0.5, -1.0, -5.0, 0.0]])
    assert fuse(versions).tolist() == [2, -4, 3, 0]


def test_selection_goes_by_entropy_not_by_the_top_probability():
    first = [[0.6, 0.2, 0.2], [0.9, 0.1, 0.0]]
    second = [[0.5, 0.5, 0.0], [0.4, 0.3, 0.3]]
    assert torch.equal(most_certain(torch.tensor([first, second])), torch.tensor([second[0], first[1]]))


def test_the_loss_weighs_each_blocks_overlap_by_the_schedule(vit):
    experiment = tuna(vit, orthogonality=0.5, schedule={"name": "geometric", "alpha": 4})
    model = experiment.model
    for parameter in model.backbone.sets.parameters():
        torch.nn.init.normal_(parameter)
    experiment.method.prepare(2, 0.1)
    model.eval()
    inputs, labels = first_batch(experiment, 2)
    expected = functional.cross_entropy(model(inputs, [2]), labels - 6)
    for block, weight in enumerate((1, 1 / 4)):
        for earlier in (0, 1):
            for ours in model.backbone.sets[2][block].up.weight.T:
                for theirs in model.backbone.sets[earlier][block].up.weight.T:
                    expected += 0.5 * weight * ours.dot(theirs).abs()
    torch.testing.assert_close(experiment.method.loss(2, (inputs, labels)), expected)


def test_a_task_changes_no_earlier_adapter_nor_the_backbone(vit):
    experiment = tuna(vit)
    experiment.advance()
    before = copy.deepcopy(experiment.model.state_dict())
    experiment.advance()
    after = experiment.model.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    parts = {"backbone.sets.1.", "backbone.sets.3.", "heads.0.", "heads.1."}
    assert {next((part for part in parts if name.startswith(part)), name) for name in changed} == parts
    ups = [after[f"backbone.sets.{index}.0.up.weight"] for index in (0, 1, 3)]
    assert torch.equal(ups[2], fuse(torch.stack(ups[:2])))


@torch.no_grad()
def test_a_prediction_adds_the_universal_adapter_to_the_most_certain_one(vit):
    experiment = tuna(vit)
    model = experiment.model.eval()
    for parameter in model.backbone.sets.parameters():
        torch.nn.init.normal_(parameter)
    inputs = first_batch(experiment, 0)[0][:8]
    expected = []
    for image in inputs:
        found = []
        for model.backbone.active in (0, 1, 3):
            found.append(model(image[None], [0, 1])[0].softmax(0))
        expected.append(min(found[:2], key=lambda p: -(p * p.log()).sum()) + found[2])
    torch.testing.assert_close(experiment.method.scores(0, 2, inputs), torch.stack(expected))


def test_a_measured_schedule_weighs_the_blocks_by_their_adapters_curvature(vit):
    experiment = tuna(vit, schedule={"name": "measured", "beta": 1})
    experiment.advance()
    experiment.method.prepare(1, 0.1)
    found, weights = experiment.method.eigenvalues, experiment.method.weights
    assert weights["block 1"] / weights["block 2"] == pytest.approx(found["block 1"] / found["block 2"])
    assert weights["block 1"] != weights["block 2"]


def test_a_backbone_without_blocks_is_refused():
    with pytest.raises(lk.LayerkeepError, match="need a vision transformer"):
        Experiment(class_recipe({"method": {"name": "tuna"}}))
