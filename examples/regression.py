"""A regression model is saved with its Keeper, and later learns more without the old data.

It predicts where the hand of a three-jointed arm is: first with the shoulder turned right, then left.
"""

import copy
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerkeep as lk

RIGHT, LEFT = (-2, 0), (0, 2)


def poses(shoulder, count=512):
    """The joints' angles, and the hand's position."""
    angles = torch.empty(count, 3).uniform_(-1, 1)
    angles[:, 0].uniform_(*shoulder)
    headings = angles.cumsum(1)
    return angles, torch.stack([headings.cos().sum(1), headings.sin().sum(1)], 1)


def make_model():
    return nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=3e-3)


def train(model, optimizer, loader, epochs):
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()


def make_loader(shoulder):
    return DataLoader(TensorDataset(*poses(shoulder)), batch_size=32, shuffle=True)


def learn_old_task(folder, epochs):
    model, data = make_model(), make_loader(RIGHT)
    train(model, adam(model), data, epochs)
    keeper = lk.Keeper(model)
    keeper.consolidate(data, likelihood="gaussian")
    keeper.save(folder / "keeper.safetensors")
    save_file(model.state_dict(), folder / "model.safetensors")


def main(epochs=20):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        learn_old_task(folder, epochs)

        # Later, with the two files and without the old data.
        model = make_model()
        model.load_state_dict(load_file(folder / "model.safetensors"))
        keeper = lk.Keeper.load(folder / "keeper.safetensors", model)

    before, unprotected, new_data = copy.deepcopy(model), copy.deepcopy(model), make_loader(LEFT)
    train(unprotected, adam(unprotected), new_data, epochs)
    optimizer = adam(model)
    with keeper.attach(optimizer):
        train(model, optimizer, new_data, epochs)

    results, tests = {}, (poses(RIGHT), poses(LEFT))
    for name, network in {"before": before, "unprotected": unprotected, "protected": model}.items():
        old, new = results[name] = [F.mse_loss(network(inputs), targets).item() for inputs, targets in tests]
        print(f"{name:<12} mean squared error on the old task {old:7.4f}   on the new task {new:7.4f}")
    return results


if __name__ == "__main__":
    main()
