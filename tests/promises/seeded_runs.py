"""Small seeded runs. Each gives {figure's name: number}, which a change of structure must leave alone."""

import copy
import functools
from pathlib import Path

import torch
from promises import commands
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import layerkeep as lk

IMPORTANCES = ("kronecker", "fisher", "empirical-fisher", "si", "mas", "rwalk", "l2")


def numbers(document, prefix=""):
    """The numbers in a document by their paths, without the timings."""
    if isinstance(document, int | float):
        return {prefix: document}
    if not isinstance(document, dict | list):
        return {}
    found = {}
    for key, value in document.items() if isinstance(document, dict) else enumerate(document):
        if key != "seconds":
            found |= numbers(value, f"{prefix}.{key}")
    return found


def _summary(weights):
    """Each tensor's norm, and its distance from a fixed pattern, which tells its entries apart."""
    found = {}
    for name, tensor in sorted(weights.items()):
        flat = tensor.double().flatten()
        pattern = torch.arange(len(flat), dtype=torch.float64).cos()
        found[name] = [flat.norm().item(), (flat - pattern * flat.norm() / pattern.norm()).norm().item()]
    return found


def _network():
    torch.manual_seed(0)
    wide = {"dtype": torch.float64}
    features = nn.Conv2d(2, 3, 3, **wide), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(27, 6, **wide), nn.Tanh(), nn.Linear(6, 3, **wide))


def _task(number):
    generator = torch.Generator().manual_seed(number)
    inputs = torch.randn(48, 2, 5, 5, generator=generator, dtype=torch.float64)
    labels = inputs[:, number % 2, number, :3].argmax(1)
    return list(zip(inputs.split(16), labels.split(16), strict=True))


def _train(model, optimizer, batches, penalty=lambda: 0):
    for inputs, labels in batches * 2:
        optimizer.zero_grad()
        (functional.cross_entropy(model(inputs), labels) + penalty()).backward()
        optimizer.step()


def keeper_run(importance, adam=False, attach=True, **arguments):
    model = _network()
    keeper = lk.Keeper(model, importance=importance, **arguments)
    for number in range(3):
        if adam:
            optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        else:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        if attach and (number or importance in ("si", "rwalk")):
            with keeper.attach(optimizer):
                _train(model, optimizer, _task(number))
        else:
            _train(model, optimizer, _task(number), keeper.penalty if number else lambda: 0)
        if number < 2:
            keeper.consolidate(_task(number), samples=32)
    found = {"weights": _summary(model.state_dict())}
    if "budget" not in arguments:
        found["penalty"] = keeper.penalty().item()
    if importance in ("kronecker", "fisher", "empirical-fisher"):
        found["forecast"] = {"total": keeper.forecast().total, "layers": dict(keeper.forecast().layers)}
    keeper.close()
    return numbers(found)


@functools.cache
def curvature_documents():
    model = _network()
    trained = copy.deepcopy(model)
    _train(trained, torch.optim.SGD(trained.parameters(), lr=0.1), _task(1))
    asked = {"samples": 24, "batches": 2, "top": 2, "coupling": "all", "proxies": True, "tolerance": 1e-6}
    before, after = (lk.profile(each, _task(0), **asked) for each in (model, trained))
    return {
        "Profile": before.to_dict(),
        "Comparison": lk.compare_profiles({"before": before, "after": after}).to_dict(),
        "UpdateAnalysis": lk.analyze_update(model, trained, _task(0), samples=24).to_dict(),
    }


def curvature():
    return {path: value for path, value in numbers(curvature_documents()).items() if "residuals" not in path}


def recipe_run(*settings):
    changes = [part for setting in ("profile=", *settings) for part in ("--set", setting)]
    with commands.empty_folder():
        recipe = commands.HERE / "stored-run.toml"
        results = commands.layerkeep("run", recipe, "--out", "run", *changes, *commands.CPU)
        (model,) = Path("run").glob("model-*.safetensors")
        weights = _summary(load_file(model))
    return numbers({"accuracy": results["accuracy_matrix"], "weights": weights})


def update():
    documents = commands.on_a_model_folder()
    account = {key: documents["learn"][key] for key in ("samples", "drift", "moved_layers")}
    probabilities = [row["probability"] for row in documents["predict"]["predictions"][::5]]
    return numbers(account | {"accuracy": documents["evaluate"]["accuracy"], "probabilities": probabilities})


def stored_sweep():
    return numbers(commands.on_a_sweep_folder()["sweep"])


_VARIANTS = {
    "penalty": {"attach": False},
    "budget": {"budget": 0.01},
    "budget, Adam": {"budget": 0.01, "adam": True},
    "each anchor": {"anchor": "each"},
    "decay": {"decay": 0.5},
    "geometric": {"schedule": lk.Geometric(0.5)},
    "measured": {"schedule": lk.Measured(0.5)},
}
_FINETUNE = 'method={name="finetune"}'
_RECIPES = {
    "finetune": (_FINETUNE, "protection="),
    "joint": ('method={name="joint"}', "protection="),
    "nearest-mean": ('method={name="nearest-mean"}', "protection="),
    "kronecker": (_FINETUNE, "protection.importance=kronecker"),
    "si, a head for each task": (_FINETUNE, "protection.importance=si", "data.scenario=task"),
    "permuted": (_FINETUNE, 'data={name="digits", stream="permuted", scenario="domain", tasks=2}'),
    "replay with fisher": (),
    "slca": ('method={name="slca", alignment_epochs=1}', "protection="),
}

IN_FLOAT64 = {
    **{f"{name}, SGD": functools.partial(keeper_run, name) for name in IMPORTANCES},
    **{f"{name}, Adam": functools.partial(keeper_run, name, adam=True) for name in IMPORTANCES},
    **{
        f"{name}, {variant}": functools.partial(keeper_run, name, **arguments)
        for name in ("kronecker", "fisher")
        for variant, arguments in _VARIANTS.items()
    },
    "curvature": curvature,
}
IN_FLOAT32 = {
    **{f"recipe: {name}": functools.partial(recipe_run, *settings) for name, settings in _RECIPES.items()},
    "learn": update,
}
RUNS = IN_FLOAT64 | IN_FLOAT32 | {"sweep": stored_sweep}
