"""Every check in tests/sharded_checks.py, on forked ranks that talk over the loopback interface."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import sharded_checks
import torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    """In a new process: once another test has started autograd's threads, this one cannot be forked."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        groups = pool.submit(sharded_checks.run_groups, tmp_path_factory.mktemp("sharded")).result()
    return sharded_checks.checks(groups)


@pytest.mark.parametrize("name", sharded_checks.checks({}))
def test_sharded(name, checks):
    checks[name]()
