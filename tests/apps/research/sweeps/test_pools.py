"""Real processes, and a real Dask cluster on 127.0.0.1, each with a worker killed midway."""

import multiprocessing
import os
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace

import dask
import distributed
import pytest
from tiny_recipes import tiny_recipe
from tiny_sweeps import EWC, PoolInThisProcess, histories, plan_of

import layerkeep as lk
from layerkeep.apps.research.sweeps import dask_pool, local_pool
from layerkeep.apps.research.sweeps.folder import SweepFolder
from layerkeep.apps.research.sweeps.jobs import Conditions, Job, Outcome, Record
from layerkeep.apps.research.sweeps.runner import run_sweep

CPU = Conditions(device="cpu")
ON_LOOPBACK = {
    "host": "127.0.0.1",
    "threads_per_worker": 1,
    "dashboard_address": None,
    "worker_dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return plan_of(tmp_path_factory.mktemp("plan"), EWC.replace("[1, 100]", "[1, 3, 10, 30]"))


@pytest.fixture(scope="module")
def expected(plan, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layerkeep.apps.research.sweeps.runner.LocalPool", PoolInThisProcess)
        return histories(run_sweep(plan, SweepFolder(tmp_path_factory.mktemp("expected")), CPU))


def after_the_first_run(act):
    acted = []

    def ended(job, _record):
        if not job.only_first and not acted:
            acted.append(act())

    return ended, acted


@pytest.mark.slow
def test_local_processes_give_the_same_results_with_one_killed(plan, expected, tmp_path):
    others = set(multiprocessing.active_children())
    ended, killed = after_the_first_run(
        lambda: (set(multiprocessing.active_children()) - others).pop().kill()
    )
    records = run_sweep(plan, SweepFolder(tmp_path), CPU, processes=2, ended=ended)
    assert killed and histories(records) == expected
    assert set(multiprocessing.active_children()) <= others


def test_a_job_that_always_kills_its_process_fails_alone(plan, monkeypatch):
    dying = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), os._exit, (1,))
    monkeypatch.setattr(local_pool.LocalPool, "_executor", lambda _: dying())
    pool = local_pool.LocalPool(CPU, lambda _: None, 1)
    pool.submit(Job("run", next(iter(plan.recipes.values()))))
    record = pool.next_ended()[1].record
    assert record.status == "failed" and "lower --jobs" in record.message


@pytest.mark.slow
def test_a_cluster_gives_the_same_results_with_a_worker_killed_and_no_shared_disk(
    plan, expected, tmp_path, monkeypatch
):
    for name in ("workers", "client"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "workers")
    impatient = dask.config.set(
        {
            # Or Dask would call a dead worker for half a minute before it turns to another.
            "distributed.comm.timeouts.connect": "3s",
            "distributed.worker.profile.enabled": False,
            "distributed.nanny.pre-spawn-environ": {"OMP_NUM_THREADS": 1},
        }
    )
    with (
        impatient,
        distributed.LocalCluster(n_workers=2, local_directory=tmp_path / "dask", **ON_LOOPBACK) as cluster,
    ):
        monkeypatch.chdir(tmp_path / "client")

        def kill_a_busy_worker():
            workers = list(cluster.scheduler.workers.values())
            victim = max(workers, key=lambda worker: len(worker.processing))
            had_work = bool(victim.processing)
            os.kill(victim.pid, signal.SIGKILL)
            while victim.address in cluster.scheduler.workers:
                time.sleep(0.01)
            return had_work

        ended, killed = after_the_first_run(kill_a_busy_worker)
        folder = SweepFolder((tmp_path / "client" / "out").relative_to(tmp_path / "client"))
        records = run_sweep(plan, folder, CPU, scheduler=cluster.scheduler_address, ended=ended)
    assert killed == [True] and histories(records) == expected
    assert list((tmp_path / "workers").iterdir()) == []


def test_a_job_that_dask_blames_for_anothers_deaths_gets_a_try_alone(monkeypatch):
    tries = Counter()

    def blamed(job, _conditions, _start):
        tries[job.name] += 1
        if job.name == "killer" or tries[job.name] == 1:
            raise distributed.KilledWorker(job.name, SimpleNamespace(address="worker"), 3)
        return Outcome(Record(status="diverged"))

    # Dask copies a function, and the count has to stay one.
    monkeypatch.setattr(dask_pool, "_blamed", blamed, raising=False)
    monkeypatch.setattr(dask_pool, "work", lambda *arguments: dask_pool._blamed(*arguments))
    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **ON_LOOPBACK) as cluster:
        pool = dask_pool.DaskPool(CPU, lambda _: None, cluster.scheduler_address)
        for name in ("killer", "innocent"):
            pool.submit(Job(name, tiny_recipe()))
        ended = {job.name: outcome.record.status for job, outcome in (pool.next_ended(), pool.next_ended())}
        pool.close()
    assert ended == {"killer": "failed", "innocent": "diverged"} and tries == {"killer": 2, "innocent": 2}


@pytest.mark.usefixtures("pool_in_this_process")
def test_a_cluster_widens_and_drops_as_local_processes_do(tmp_path):
    plan = plan_of(tmp_path, EWC, {"sweep.widen": 1, "sweep.drop": 0})
    here, there = SweepFolder(tmp_path / "here"), SweepFolder(tmp_path / "there")
    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **ON_LOOPBACK) as cluster:
        records = run_sweep(plan, there, CPU, scheduler=cluster.scheduler_address)
    assert histories(records) == histories(run_sweep(plan, here, CPU))
    assert there.plan() == here.plan() and len(there.plan().settings) == 4


def test_a_scheduler_that_is_not_there_is_named(plan, tmp_path):
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(lk.LayerkeepError, match="Cannot reach a Dask scheduler"):
            run_sweep(plan, SweepFolder(tmp_path / "out"), CPU, scheduler=address)
    assert not (tmp_path / "out").exists()
