import gc
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from tiny_sweeps import PoolInThisProcess

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", help="Run every case in tests/devices there, such as on cuda or cpu.")
    parser.addoption("--slow", action="store_true", help="Also run the tests that are marked as slow.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("runs only with --slow")


def pytest_collection_finish():
    """Every Trainer collects garbage several times, and would search all the imported libraries for it."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def device(request, monkeypatch):
    """On the CPU, layerkeep is made to take the paths that it takes on an accelerator."""
    chosen = torch.device(request.config.getoption("--device") or "cpu")
    if chosen.type == "cpu":
        monkeypatch.setattr("layerkeep.system.devices.HOST_TYPES", set())
    return chosen


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERKEEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return folder


@pytest.fixture
def pool_in_this_process(monkeypatch):
    monkeypatch.setattr("layerkeep.apps.research.sweeps.runner.LocalPool", PoolInThisProcess)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
