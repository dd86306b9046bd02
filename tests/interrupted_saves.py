"""Interrupts `Keeper.save` and prints what loads afterwards.

A process of its own: it forks, which is safe only before any thread has started, and limits its file size.
"""

import itertools
import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import torch

import layerkeep as lk


def fill_the_disk(keeper, model, path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, limits[1]))
    keeper.strength = 1
    try:
        keeper.save(path)
    except lk.LayerkeepError:
        return {
            "strength": lk.Keeper.load(path, model).strength,
            "files": [file.name for file in path.parent.iterdir()],
        }
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return "the save went through"


def kill_while_saving(keeper, path, strengths, delay):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            for keeper.strength in itertools.cycle(strengths):
                keeper.save(path)
                os.write(writer, b".")
        finally:
            os._exit(1)
    os.close(writer)
    os.read(reader, 1)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    os.close(reader)


def main(folder):
    torch.set_num_threads(1)
    model, path, chance = torch.nn.Linear(300, 200), folder / "state", random.Random(0)
    keeper = lk.Keeper(model, importance="l2", strength=0)
    keeper.consolidate()
    keeper.save(path)
    report = {"after a full disk": fill_the_disk(keeper, model, path), "strengths": []}
    for _ in range(50):
        kill_while_saving(keeper, path, chance.sample([1, 2], 2), chance.uniform(0, 0.02))
        report["strengths"].append(lk.Keeper.load(path, model).strength)
    report["files left by kills in the middle"] = len(list(folder.iterdir())) - 1
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
