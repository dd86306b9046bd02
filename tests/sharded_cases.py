"""A small Llama under FSDP2, the same run in one process, and forked gloo ranks to run it on."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from unittest import mock

import tiny_language_models as language
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import layerkeep as lk
from layerkeep.protection import placement
from layerkeep.protection.stepping.pulls import blocks
from layerkeep.system.sharding import gathering

# At its usual 1e-8, Adam turns a gradient that is only rounding error into a step, which differs by CPU.
EPS_ABOVE_ROUNDING = 1e-5


def on_ranks(count, folder, name, pieces, then_kill=False):
    """What each of the `pieces` of work returns on each of `count` new processes, or its traceback.

    They are forked, so that they share the imports, and meet through a file.
    """

    def run(rank):
        gc.freeze()  # or the collector would copy all of the parent's memory
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
        )
        # The trainers ask for an address. Nothing listens there.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
        # A rank that waits in vain gives up, so a hang shows as a failure.
        store = (folder / f"{name}.store").as_uri()
        dist.init_process_group("gloo", store, timedelta(seconds=90), world_size=count, rank=rank)
        results = {key: attempt(piece) for key, piece in pieces.items()}
        (folder / f"{name}.{rank}").write_bytes(pickle.dumps(results))
        if then_kill:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    processes = [multiprocessing.get_context("fork").Process(target=run, args=(at,)) for at in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    by_rank = [pickle.loads((folder / f"{name}.{rank}").read_bytes()) for rank in range(count)]
    return {key: [results[key] for results in by_rank] for key in pieces}


def attempt(work):
    try:
        return work()
    except BaseException:
        return traceback.format_exc()


def shard(model, **options):
    """By block, if this process is one of several."""
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        blocks = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, **options)
    return model


@contextlib.contextmanager
def as_if_large():
    """The larger weights are then lent for each operation, and measured in turns."""
    with (
        mock.patch.object(gathering, "_MOST_WEIGHTS_KEPT_WHOLE", 1500),
        mock.patch.object(placement, "_FEWEST_WEIGHTS_A_TURN", 1),
    ):
        yield


def own_rows(batches):
    return (
        [rows[dist.get_rank() :: dist.get_world_size()] for rows in batches]
        if dist.is_initialized()
        else batches
    )


def whole_weights(model):
    trained = [value.detach() for value in model.parameters() if value.requires_grad]
    return torch.cat(
        [(each.full_tensor() if isinstance(each, DTensor) else each).flatten() for each in trained]
    )


def bytes_held(root):
    """Of every tensor's memory that can be reached from `root`, found without asking layerkeep."""
    waiting, seen, storages = [root], set(), {}
    while waiting:
        if id(item := waiting.pop()) in seen or isinstance(item, torch.nn.Parameter | dist.DeviceMesh):
            continue
        seen.add(id(item))
        if type(item) is torch.Tensor:
            if not item.is_meta:
                storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list | tuple):
            waiting += item
        else:
            waiting += getattr(item, "__dict__", {}).values()
    return sum(storages.values())


def state_bytes(keeper):
    return bytes_held([keeper._protector.memory, keeper._protector.training])


@dataclass
class Case:
    lora: bool = False
    settings: dict = field(default_factory=dict)
    probes: bool = True
    is_large: bool = False
    optimizer: str = "AdamW"
    eps: float = 1e-8
    steps: int = 6
    tasks: int = 1
    shard_late: bool = False
    waits: bool = False
    """Whether a Kronecker update comes at every second step, as it does later in a task on a larger model."""
    dtype: torch.dtype = torch.float32
    config: dict = field(default_factory=dict)

    def model(self):
        model = language.llama(**self.config).to(self.dtype)
        return language.with_lora(model) if self.lora else model

    def stepper(self, model):
        trained = [value for value in model.parameters() if value.requires_grad]
        if self.optimizer == "SGD":
            return torch.optim.SGD(trained, 0.01, momentum=0.9)
        return getattr(torch.optim, self.optimizer)(trained, 2e-3, eps=self.eps)

    def consolidate(self, keeper, model, seed=0):
        written = language.written_by(model, 24, seed=seed)
        keeper.consolidate(written if self.probes else list(written))

    def start(self):
        model = self.model() if self.shard_late else shard(self.model())
        keeper = lk.Keeper(model, **self.settings)
        self.consolidate(keeper, model)
        model = shard(model) if self.shard_late else model
        keeper._protector.training.steps = 8 if self.waits else 0
        return model, keeper, self.stepper(model)

    def train(self, model, optimizer, start=0, stop=None):
        with (
            mock.patch.object(blocks, "_FEWEST_WEIGHTS_TO_WAIT", 0)
            if self.waits
            else contextlib.nullcontext()
        ):
            language.train(model, optimizer, own_rows(language.counting(self.steps))[start:stop])

    def run(self):
        with as_if_large() if self.is_large else contextlib.nullcontext():
            model, keeper, optimizer = self.start()
            for task in range(self.tasks):
                with keeper.attach(optimizer):
                    self.train(model, optimizer)
                    held = state_bytes(keeper)
                    if task + 1 < self.tasks:
                        self.consolidate(keeper, model, task + 1)
            return outcome(model, keeper) | {"bytes": held}


def outcome(model, keeper):
    return {"weights": whole_weights(model), "forecast": keeper.forecast()}


def differences(found, expected):
    """Of the weights at most, and of the forecast as a share of it."""
    forecasts = [[each["forecast"].total, *each["forecast"].layers.values()] for each in (found, expected)]
    drift = max(abs(one - other) for one, other in zip(*forecasts, strict=True)) / forecasts[1][0]
    return (found["weights"] - expected["weights"]).abs().max().item(), drift


def largest_share(by_rank, alone):
    """Of the whole state, less what a single process on a CPU keeps besides."""
    held = [each["bytes"] for each in by_rank]
    return max(held) / min(sum(held), alone["bytes"])
