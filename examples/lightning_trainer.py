"""One added callback under Lightning. Needs the `lightning` extra.

A convolutional network with BatchNorm learns handwritten digits, and then their negatives.
"""

import copy

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerkeep as lk
from layerkeep.integrations.lightning import KeeperCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch, index):
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def digits(negative):
    """A training loader, and the test images with their labels."""
    data = load_digits()
    images = torch.tensor(data.images / 16, dtype=torch.float32).unsqueeze(1)
    images = 1 - images if negative else images
    labels, is_test = torch.tensor(data.target), torch.arange(len(images)) % 5 == 0
    loader = DataLoader(TensorDataset(images[~is_test], labels[~is_test]), batch_size=32, shuffle=True)
    return loader, (images[is_test], labels[is_test])


def fit(model, loader, epochs, callbacks=None):
    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader)


@torch.no_grad()
def accuracy(model, images, labels):
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


def main(epochs=5):
    torch.manual_seed(0)
    (old_loader, old_test), (new_loader, new_test) = digits(negative=False), digits(negative=True)
    model = Classifier()
    fit(model, old_loader, epochs)
    before, unprotected = copy.deepcopy(model), copy.deepcopy(model)
    fit(unprotected, new_loader, epochs)

    keeper = lk.Keeper(model)
    keeper.consolidate(old_loader)
    fit(model, new_loader, epochs, callbacks=[KeeperCallback(keeper)])

    results = {}
    for name, network in {"before": before, "unprotected": unprotected, "protected": model}.items():
        old, new = results[name] = accuracy(network, *old_test), accuracy(network, *new_test)
        print(f"{name:<12} old task {old:6.1%}   new task {new:6.1%}")
    return results


if __name__ == "__main__":
    main()
