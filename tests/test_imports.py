"""Nobody waits for a library that their work does not use."""

import ast
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import layerkeep as lk
from layerkeep.cli.profile import profile

MODEL_FOLDER = Path(__file__).parent / "fixtures" / "model-format-1" / "image"
COMMAND = """
from layerkeep.cli import main
def command(*arguments):
    try:
        main(arguments)
    except SystemExit as end:
        return end.code
"""


def modules_after(program):
    program += "\nimport sys; print(*sys.modules)"
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return set(finished.stdout.splitlines()[-1].split())


def test_help_and_history_need_no_torch():
    program = f"""{COMMAND}
from layerkeep.cli.app import app
assert command("--help") == command("history", {str(MODEL_FOLDER)!r}) == 0
for each in app.registered_commands:
    assert command(each.callback.__name__, "--help") == 0
"""
    assert not modules_after(program) & {"torch", "numpy", "matplotlib"}


def test_a_keeper_needs_only_torch_and_learning_needs_no_research(tmp_path):
    program = f"""
import sys, torch, layerkeep as lk
lk.Keeper(torch.nn.Linear(2, 2)).consolidate([(torch.ones(8, 2), torch.zeros(8).long())])
loaded = sys.modules.keys() & {{"sklearn", "scipy", "pyarrow", "matplotlib", "pydantic"}}
assert not loaded, loaded
{COMMAND}
assert command("learn", {str(tmp_path / "model")!r}, {str(tmp_path / "missing.csv")!r}) == 2
"""
    modules = modules_after(program)
    assert "layerkeep.apps.classifier.learning" in modules and "layerkeep.apps.research" not in modules


def test_type_checkers_see_the_names_that_are_loaded():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(lk))) if isinstance(node, ast.ImportFrom)
    ]
    declared = {
        (node.module, name.name) for node in imports for name in node.names if node.module != "typing"
    }
    loaded = {
        (f"layerkeep.{module}", name) for module, names in lk._NAMES_BY_MODULE.items() for name in names
    }
    assert declared == loaded
    assert {name for _, name in loaded} == set(lk.__all__) <= set(dir(lk))


def test_lazy_names_behave_like_any_other(monkeypatch):
    names = {}
    exec("from layerkeep import *", names)
    assert pickle.loads(pickle.dumps(names["Geometric"](2))) == lk.Geometric(2)
    monkeypatch.delattr(lk, "schedules")
    assert lk.schedules.Geometric is lk.Geometric
    with pytest.raises(AttributeError, match="no attribute 'Keper'"):
        _ = lk.Keper


def test_the_profile_command_repeats_the_defaults_that_it_cannot_import():
    ours, theirs = (inspect.signature(each).parameters for each in (profile, lk.profile))
    for name in ("memory_gib", "tolerance", "method", "max_steps"):
        assert ours[name].default == theirs[name].default
