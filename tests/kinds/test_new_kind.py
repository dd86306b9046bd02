"""The one file in CONTRIBUTING.md really does add a kind."""

import copy
import json
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from promises.commands import write_images

import layerkeep as lk
from layerkeep import kinds
from layerkeep.cli import main

IMAGES = [{"pixel_values": torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))}]


@pytest.fixture
def one_file(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(encoding="utf-8")
    file = re.search(r"## Adding a kind.*?```python\n(.*?)```", guide, re.DOTALL)[1]
    (tmp_path / "depth.py").write_text(file)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    kinds._all_kinds.cache_clear()
    yield
    kinds._all_kinds.cache_clear()
    del sys.modules["layerkeep.kinds.depth"]


@pytest.fixture
def models():
    torch.manual_seed(0)
    config = transformers.GLPNConfig(
        depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, sr_ratios=[1] * 4,
        decoder_hidden_size=8, initializer_range=0.1,
    )  # fmt: skip
    base = transformers.GLPNForDepthEstimation(config).eval()
    tuned = copy.deepcopy(base)
    tuned.head.head[0].weight.data += 0.05 * torch.randn_like(tuned.head.head[0].weight)
    return base, tuned


@torch.no_grad()
def drift(base, tuned, batch):
    gaps = base(**batch).predicted_depth - tuned(**batch).predicted_depth
    return gaps.square().sum().item() / 2 / len(gaps)


def test_without_the_file_the_model_is_not_understood(models):
    with pytest.raises(lk.LayerkeepError, match="without logits"):
        lk.audit(*models, IMAGES)


def test_the_functions_and_a_keeper_take_it(one_file, models):
    base, tuned = models
    expected, found = drift(base, tuned, IMAGES[0]), lk.audit(base, tuned, IMAGES)
    assert found.drift == pytest.approx(expected, rel=1e-3)
    assert found.changes[0].before.startswith("depths from")

    repaired = lk.repair(base, tuned, new=IMAGES, samples=6, steps=0, strength=1, report=None)
    assert drift(base, repaired, IMAGES[0]) < expected / 2
    assert drift(base, lk.merge(base, [(base, IMAGES), (tuned, IMAGES)]), IMAGES[0]) < expected / 2

    keeper = lk.Keeper(base)
    keeper.consolidate(IMAGES, probes=2)
    base.load_state_dict(tuned.state_dict())
    assert keeper.forecast().total == pytest.approx(expected, rel=0.5)


def test_the_command_loads_it(one_file, models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, model in zip(("base", "tuned"), models, strict=True):
        model.save_pretrained(name)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("base")
    write_images("old", ["red"])
    with pytest.raises(SystemExit, match="0"):
        main(["audit", "base", "tuned", "--old", "old/red", "--samples", "4", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["drift"] > 0 and found["changes"][0]["after"].startswith("depths from")
