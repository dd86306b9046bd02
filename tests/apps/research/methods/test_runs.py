"""Whole runs of each method: resumed, in lower precision, with loader workers."""

import pytest
import torch
from feature_clusters import head_of, knowing
from run_folders import interrupt, outcome, run
from tiny_backbones import save_vit
from tiny_recipes import class_recipe, tiny_recipe
from torch.nn import functional

import layerkeep as lk
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.runner import run_recipe

SHORT = {"training.steps": 4, "data.train_per_class": 12, "data.test_per_class": 4}
MEASURED = {"name": "measured", "beta": 0.5}
METHODS = {
    "slca": {"method": {"name": "slca", "schedule": MEASURED}, "protection.samples": 20},
    "tuna": {"method": {"name": "tuna", "schedule": MEASURED}},
    "replay": {"method": {"name": "replay", "memory": 10}, "protection.importance": "fisher"},
    "learn": {"method": {"name": "learn"}},
    "nearest-mean": {"method": {"name": "nearest-mean"}},
}


def text_recipe(bert, overrides=None):
    data = {"name": "text5", "stream": "domains", "tasks": 3, "max_length": 8, "validation": 0.25}
    training = {"optimizer": "adamw", "lr": 0.02, "steps": 20, "batch_size": 16}
    return tiny_recipe({"data": data, "model": bert, "training": training} | (overrides or {}))


@pytest.mark.parametrize("name", [*METHODS, "text"])
def test_a_stopped_run_resumes_to_the_same_result(name, vit, bert, text_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERKEEP_DATA", str(text_folder))
    if name == "text":
        recipe = text_recipe(bert, {"protection": {}, "training.steps": 4})
    else:
        recipe = class_recipe(SHORT | METHODS[name] | {"model": vit, "data.augment": ["crop", "flip"]})
    run(recipe, tmp_path / "unbroken")
    interrupt(recipe, tmp_path / "broken")
    assert (tmp_path / "broken" / "model-1.safetensors").exists()
    run(recipe, tmp_path / "broken")
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize("name", METHODS)
def test_a_last_task_of_one_class_is_learned(name, vit):
    recipe = class_recipe(SHORT | METHODS[name] | {"model": vit, "data.tasks": None, "data.increment": 9})
    experiment = Experiment(recipe, device="cpu")
    experiment.advance()
    experiment.advance()
    inputs, _ = next(iter(experiment.batches(experiment.stream.tasks[1].test)))
    scores = experiment.method.scores(1, 2, inputs)
    assert scores.shape == (4, 10) and scores.isfinite().all()


def test_a_run_from_other_pretrained_weights_is_refused(tmp_path):
    model = {"name": "pretrained", "source": save_vit(tmp_path / "vit")}
    recipe = class_recipe(SHORT | {"model": model, "data.tasks": 1})
    run(recipe, tmp_path / "run")
    save_vit(tmp_path / "vit")
    with pytest.raises(lk.LayerkeepError, match="other pretrained weights"):
        run(recipe, tmp_path / "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"protection.schedule": {"name": "explicit", "weights": {"heads": 0}}}, "Unknown layer 'heads'"),
        ({"protection.layers": {"all": ["body"]}}, "matches no module"),
        ({"protection": {"importance": "si", "exact": True}}, "exact is for"),
        ({"protecton": None}, "Unknown key 'protecton'"),
        ({"training.lr_drop_at": 0.5}, "needs lr_decay"),
        ({"data.max_length": 9}, "is for text"),
        ({"training.lr": 1e39}, "too large"),
    ],
)
def test_a_mistake_is_met_before_any_training(overrides, message):
    with pytest.raises(lk.LayerkeepError, match=message):
        run_recipe(tiny_recipe(overrides), progress=lambda _: pytest.fail("trained first"))


def test_a_diverging_alignment_names_its_own_rate():
    with pytest.raises(lk.LayerkeepError, match=r"method\.alignment_lr"):
        run_recipe(class_recipe(SHORT | {"method": {"name": "slca", "alignment_lr": 1e30}}))


def test_a_lost_method_file_is_named(tmp_path):
    recipe = class_recipe(SHORT | {"method": {"name": "slca"}})
    interrupt(recipe, tmp_path)
    (tmp_path / "method-1.safetensors").unlink()
    with pytest.raises(lk.LayerkeepError, match=r"method-1\.safetensors is missing"):
        run(recipe, tmp_path)


def test_text_tasks_each_have_a_head_on_one_protected_encoder(bert, text_folder):
    experiment = Experiment(text_recipe(bert, {"protection": {}}), data_dir=text_folder, device="cpu")
    while not experiment.finished:
        experiment.advance()
    assert [head.out_features for head in experiment.model.heads] == [4, 5, 5]
    assert set(experiment.keeper.structure) == {name for name, _ in experiment.model.named_parameters()}
    assert experiment.results().test.average_accuracy > 0.6


@pytest.mark.parametrize("scenario", ["class", "task", "domain"])
def test_nearest_mean_is_the_cosine_to_each_classs_mean_feature(scenario):
    recipe = class_recipe({"method": {"name": "nearest-mean"}, "training": None, "data.scenario": scenario})
    experiment = Experiment(recipe, device="cpu")
    features, labels = [], []
    for number, task in enumerate(experiment.stream.tasks):
        experiment.advance()
        inputs, own = task.train.batch(torch.arange(len(task.train)), "cpu")
        if scenario != "task" or number == 2:
            features.append(experiment.model.backbone(inputs))
            labels.append(own)
    queries, features, labels = features[-1], torch.cat(features), torch.cat(labels)
    means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
    cosines = functional.cosine_similarity(queries[:, None], means[None], dim=2)
    torch.testing.assert_close(experiment.method.scores(2, 3, inputs), 20 * cosines)


@pytest.mark.parametrize("scenario", ["class", "task", "domain"])
def test_learn_has_the_head_of_all_samples_that_share_one(scenario):
    recipe = class_recipe({"method": {"name": "learn"}, "training": None, "data.scenario": scenario})
    experiment = Experiment(recipe, device="cpu")
    while not experiment.finished:
        experiment.advance()
    tasks = experiment.stream.tasks[2 * (scenario == "task") :]
    batches = [task.train.batch(torch.arange(len(task.train)), "cpu") for task in tasks]
    inputs, labels = map(torch.cat, zip(*batches, strict=True))
    features = experiment.model.backbone(inputs)
    expected = head_of(knowing(features, labels)).probabilities(features)
    torch.testing.assert_close(experiment.method.scores(2, 3, inputs).softmax(1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_keeps_float32_weights_and_learns_as_well(precision):
    settings = {"training.steps": 20, "data.tasks": 2, "protection.samples": 100}
    experiment = Experiment(tiny_recipe(settings | {"training.precision": precision}), device="cpu")
    seen = set()
    experiment.model.heads[0].register_forward_hook(lambda *call: seen.add(call[2].dtype))
    experiment.train(0)
    assert seen == {getattr(torch, precision)}
    assert {weight.dtype for weight in experiment.model.parameters()} == {torch.float32}
    lower, full = (
        run_recipe(tiny_recipe(settings | {"training.precision": each}), device="cpu").test.average_accuracy
        for each in (precision, "float32")
    )
    assert lower == pytest.approx(full, abs=0.03)


def test_loader_workers_change_no_number(vit, tmp_path):
    overrides = {"model": vit, "data.augment": ["crop", "brightness"], "data.tasks": 2, "data.validation": 0}
    recipe = class_recipe(SHORT | overrides | {"method": {"name": "tuna"}})
    for workers in (0, 2):
        run(recipe, tmp_path / str(workers), workers=workers)
    assert outcome(tmp_path / "0") == outcome(tmp_path / "2")
