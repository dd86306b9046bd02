import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from keeper_cases import assert_identical, both_forms, consolidated, perceptron, task
from keeper_oracles import example, shift_
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import layerkeep as lk
from layerkeep.protection import state_file

on_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, file limits and a umask")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "keeper.safetensors"
    consolidated(perceptron()).save(path)
    return path


@pytest.mark.parametrize("importance", ["kronecker", "fisher", "mas", "l2"])
def test_a_loaded_keeper_is_the_saved_one(importance, tmp_path):
    model, inputs, targets = example("convolutional")
    model.to(memory_format=torch.channels_last)
    keeper = lk.Keeper(model, importance=importance, schedule=lk.Step(2, 0.1), decay=0.5, anchor="each")
    for name in ("first", "zweite Aufgabe ü"):
        keeper.consolidate([(inputs, targets)], name=name)
        shift_(model, 0.1)
    keeper.save(tmp_path / "state")
    loaded = lk.Keeper.load(tmp_path / "state", model)
    assert_identical(loaded.state_dict(), keeper.state_dict())
    assert (repr(loaded), loaded.layer_weights) == (repr(keeper), keeper.layer_weights)
    assert loaded.penalty().item() == pytest.approx(keeper.penalty().item())


def test_a_state_dict_is_a_copy_that_survives_a_weights_only_checkpoint(tmp_path):
    model = perceptron()
    keeper, other = consolidated(model), lk.Keeper(model)
    shift_(model, 0.1)
    expected, given = keeper.penalty(), keeper.state_dict()
    torch.save({"keeper": given}, tmp_path / "checkpoint")
    taken = torch.load(tmp_path / "checkpoint", weights_only=True)["keeper"]
    other.load_state_dict(taken)
    for tensor in (*given.values(), *taken.values()):
        tensor.zero_()
    assert keeper.penalty() == other.penalty() == expected


@both_forms
def test_the_file_is_safetensors_with_json_and_its_size_ignores_the_samples(importance, tmp_path):
    shapes = []
    for samples in (20, 200):
        consolidated(perceptron(), task(0, samples, 100), importance=importance).save(tmp_path / "state")
        tensors = load_file(tmp_path / "state")
        document = json.loads(bytes(tensors.pop("layerkeep.document").tolist()))
        assert (document["format"], document["tasks"][0]["samples"]) == (state_file.FORMAT, samples)
        shapes.append({name: tensor.shape for name, tensor in tensors.items()})
    assert shapes[0] == shapes[1]
    with safe_open(tmp_path / "state", "pt") as file:
        assert file.metadata()["layerkeep.format"] == str(state_file.FORMAT)


@both_forms
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Linear(6, 8)), r"no parameter '2\."),
        (perceptron(width=5), r"'0\.weight' has shape \(5, 6\)"),
        (perceptron(width=9), r"'2\.weight' has shape \(9, 9\).*\(8, 8\)"),
        (perceptron(classes=2), r"'4\.weight' has shape \(2, 8\)"),
    ],
)
def test_another_models_state_is_refused_by_name(importance, model, message):
    state, keeper = consolidated(perceptron(), importance=importance).state_dict(), lk.Keeper(model)
    before = keeper.state_dict()
    with pytest.raises(lk.LayerkeepError, match=message):
        keeper.load_state_dict(state)
    assert_identical(keeper.state_dict(), before)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_named(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(lk.LayerkeepError, match="truncated"):
        lk.Keeper.load(path, perceptron())


def test_a_flipped_bit_anywhere_in_the_data_is_noticed(path):
    content, model = path.read_bytes(), perceptron()
    for place in range(8 + int.from_bytes(content[:8], "little"), len(content), 97):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(lk.LayerkeepError, match="damaged"):
            lk.Keeper.load(path, model)


def test_a_changed_type_in_the_header_is_noticed(path):
    path.write_bytes(path.read_bytes().replace(b'"F64"', b'"I64"', 1))
    with pytest.raises(lk.LayerkeepError, match=r"damaged.*int64"):
        lk.Keeper.load(path, perceptron())


def without_one_key(part):
    """Every copy of a JSON value that lacks one key, at any depth."""
    if isinstance(part, dict):
        for key, value in part.items():
            yield {other: part[other] for other in part if other != key}
            yield from (part | {key: smaller} for smaller in without_one_key(value))
    elif isinstance(part, list) and part:
        yield from ([smaller, *part[1:]] for smaller in without_one_key(part[0]))


@both_forms
def test_a_state_with_a_right_checksum_and_a_wrong_part_is_refused(importance):
    keeper = consolidated(perceptron(), importance=importance, schedule=lk.Geometric(2))
    before = keeper.state_dict()
    document, tensors = state_file.unseal(before, "")
    del document["format"]
    documents = [*without_one_key(document)]
    documents += [document | {key: 7} for key in document if key != "drift_factor"]
    documents += [document | {key: []} for key in ("tasks", "layers", "terms", "drift_factor")]
    cases = [(wrong, tensors) for wrong in documents]
    for name, tensor in tensors.items():
        cases.append((document, {other: tensors[other] for other in tensors if other != name}))
        cases.append((document, tensors | {name: tensor[1:]}))
    for case in cases:
        with pytest.raises(lk.LayerkeepError, match=r"is damaged: .* Restore it"):
            keeper.load_state_dict(state_file.seal(*case))
    assert_identical(keeper.state_dict(), before)


def test_a_newer_format_is_named(path):
    document, tensors = state_file.unseal(consolidated(perceptron()).state_dict(), "")
    state_file.write_state(state_file.seal(document | {"format": 99}, tensors), path)
    with pytest.raises(lk.LayerkeepError, match=r"format 99.*Upgrade"):
        lk.Keeper.load(path, perceptron())


def test_pickles_weights_and_missing_files_are_refused(path):
    model = perceptron()
    torch.save(consolidated(model).state_dict(), path)
    with pytest.raises(lk.LayerkeepError, match="not a safetensors file"):
        lk.Keeper.load(path, model)
    save_file(model.state_dict(), path)
    with pytest.raises(lk.LayerkeepError, match="not a Keeper's state"):
        lk.Keeper.load(path, model)
    with pytest.raises(lk.LayerkeepError, match="no state file"):
        lk.Keeper.load(path.with_name("absent"), model)
    with pytest.raises(lk.LayerkeepError, match="could not be written"):
        lk.Keeper(model).save(path.parent / "absent" / "state")


@on_posix
@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_the_umask_is_honoured(path, umask):
    usual = os.umask(umask)
    try:
        lk.Keeper(perceptron()).save(path)
    finally:
        os.umask(usual)
    assert stat.S_IMODE(path.stat().st_mode) == 0o666 & ~umask


@on_posix
def test_a_full_disk_and_fifty_kills_leave_a_file_that_loads(tmp_path):
    script = Path(__file__).parents[1] / "interrupted_saves.py"
    finished = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    assert report["after a full disk"] == {"strength": 0, "files": ["state"]}
    assert len(report["strengths"]) == 50
    assert set(report["strengths"]) == {1, 2}
    assert report["files left by kills in the middle"] > 0
