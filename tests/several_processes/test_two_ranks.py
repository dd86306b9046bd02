"""One launch of two ranks on the loopback interface runs every check in tests/rank_checks.py."""

import json
import os
import subprocess
import sys

import pytest
import rank_checks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        # The trainers ask for these. The ranks meet through a file, so nothing listens there.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    # A rank that waits in vain gives up after the group's timeout, so a hang shows as a failed check.
    subprocess.run(
        [sys.executable, rank_checks.__file__, folder], env=environment, cwd=folder, timeout=900, check=True
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("check", rank_checks.CHECKS)
def test_two_ranks(check, outcomes):
    for rank, found in enumerate(outcomes):
        if found.get(check) != "passed":
            pytest.fail(f"On rank {rank}: {found.get(check, 'the process ended first')}", pytrace=False)
