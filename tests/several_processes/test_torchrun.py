"""`layerkeep run` under torchrun, with two gloo ranks on the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from run_folders import interrupt, outcome, run

from layerkeep.apps.research.runs.recipe_file import load_recipe

# An odd batch, so that the ranks' parts differ.
RECIPE = """
data = { name = "digits", scenario = "class", tasks = 3, increment = 3, train_per_class = 30 }
model = { name = "mlp", hidden = [16] }
training = { lr = 0.05, backbone_factor = 0.5, batch_size = 15, steps = 10 }
method = { name = "slca" }
protection = { importance = "fisher" }
"""


def test_two_ranks_resume_a_run_and_agree_with_one_process(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(RECIPE)
    run(load_recipe(path), tmp_path / "one")
    interrupt(load_recipe(path), tmp_path / "two")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = ["layerkeep", "run", path, "--out", tmp_path / "two", "--device=cpu", "--json"]
    finished = subprocess.run(
        [sys.executable, "-m", *launch, "-m", *command],
        env=os.environ
        | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    assert "processes 1 (now 2)" in finished.stderr and finished.stderr.count("Task 3 of 3") == 1
    (alone, expected), (_, found) = outcome(tmp_path / "one"), outcome(tmp_path / "two")
    assert json.loads(finished.stdout)["last_accuracy"] == pytest.approx(alone["last_accuracy"], abs=0.005)
    assert found.keys() == expected.keys()
    for name in expected:
        # A Cholesky factor magnifies rounding where only the ridge holds it up.
        tolerance = 1e-2 if name.startswith(("factors", "aligned")) else 1e-5
        torch.testing.assert_close(found[name], expected[name], atol=tolerance, rtol=0)
