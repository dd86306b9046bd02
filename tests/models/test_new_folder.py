"""A write into an empty folder that is killed at each of its renames."""

import itertools
import os
from pathlib import Path

import pytest

from layerkeep import LayerkeepError
from layerkeep.models.new_folder import new_folder

FILES = {"config.json", "model.safetensors", "tokenizer.json"}


def write(out):
    with new_folder(out) as folder:
        for name in FILES:
            (folder / name).write_text(name)


def killed_after(renames, out):
    if not (child := os.fork()):
        done, rename = itertools.count(1), Path.rename

        def rename_and_die(source, target):
            if renames:
                rename(source, target)
            if next(done) >= renames:
                os._exit(9)

        Path.rename = rename_and_die
        try:
            write(out)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_killed_write_leaves_no_weights_and_does_not_block_the_next(tmp_path, renames):
    killed_after(renames, tmp_path)
    assert len(list(tmp_path.iterdir())) == renames + 1 and not (tmp_path / "model.safetensors").exists()
    write(tmp_path)
    assert {entry.name for entry in tmp_path.iterdir()} == FILES


@pytest.mark.parametrize(("renames", "kept"), [(1, "notes.txt"), (3, "model.safetensors")])
def test_neither_a_users_file_nor_a_whole_model_is_a_leftover(tmp_path, renames, kept):
    killed_after(renames, tmp_path)
    if kept not in FILES:
        (tmp_path / kept).write_text("mine")
    with pytest.raises(LayerkeepError, match=kept):
        write(tmp_path)
    assert (tmp_path / kept).exists()


def test_a_write_that_still_runs_keeps_the_folder(tmp_path):
    with new_folder(tmp_path) as folder:
        (folder / "config.json").write_text("first")
        with pytest.raises(LayerkeepError, match="not an empty folder"):
            write(tmp_path)
    assert (tmp_path / "config.json").read_text() == "first"
