"""What each of two processes runs. Spawned processes need a module that they can import."""

import os

import pytest
import torch
import torch.distributed as dist
from hessian_oracles import perceptron

import layerkeep as lk


def profile_on_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x, y = perceptron(21)
    options = {"coupling": "adjacent", "batches": 2, "samples": None}
    alone, whole = lk.profile(model, [(x, y)], **options), lk.profile(model, [(x, y)]).eigenvalues
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    together = lk.profile(model, [(x, y)], **options)
    assert max(seen) == 5
    assert together.eigenvalues == pytest.approx(alone.eigenvalues, rel=1e-4)
    assert together.coupling == pytest.approx(alone.coupling, rel=1e-3)
    shard = (x[:15], y[:15]) if rank else (x[15:], y[15:])
    assert lk.profile(model, [shard], memory_gib=2e-6).eigenvalues == pytest.approx(whole, rel=1e-4)
    dist.destroy_process_group()
