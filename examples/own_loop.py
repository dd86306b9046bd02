"""Three added lines in a training loop of your own.

A network learns handwritten digits, and then the same digits turned on their side.
"""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerkeep as lk


def digits(quarter_turns):
    """A training loader, and the test images with their labels."""
    data = load_digits()
    images = torch.tensor(data.images / 16, dtype=torch.float32).rot90(quarter_turns, (1, 2))
    labels, is_test = torch.tensor(data.target), torch.arange(len(images)) % 5 == 0
    loader = DataLoader(TensorDataset(images[~is_test], labels[~is_test]), batch_size=32, shuffle=True)
    return loader, (images[is_test], labels[is_test])


def train(model, optimizer, loader, epochs):
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


@torch.no_grad()
def accuracy(model, images, labels):
    return (model(images).argmax(1) == labels).float().mean().item()


def main(epochs=10):
    torch.manual_seed(0)
    (old_loader, old_test), (new_loader, new_test) = digits(0), digits(1)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    train(model, sgd(model), old_loader, epochs)
    before, unprotected = copy.deepcopy(model), copy.deepcopy(model)
    train(unprotected, sgd(unprotected), new_loader, epochs)

    optimizer = sgd(model)
    keeper = lk.Keeper(model)
    keeper.consolidate(old_loader)  # the last time that the old data is needed
    with keeper.attach(optimizer):
        train(model, optimizer, new_loader, epochs)

    results = {}
    for name, network in {"before": before, "unprotected": unprotected, "protected": model}.items():
        old, new = results[name] = accuracy(network, *old_test), accuracy(network, *new_test)
        print(f"{name:<12} old task {old:6.1%}   new task {new:6.1%}")
    print(f"Forecast drift on the old task: {keeper.forecast().total:.3f} nats")
    return results


if __name__ == "__main__":
    main()
