"""Full fine-tuning on all the data at once, with a linear head that starts at the class means."""

import time

import torch
from sequences import DataSet, examples_of, mean, quiet
from torch import nn
from torch.nn import functional

from layerkeep.apps.classifier.learning.reading import read_through

BATCH, RATE, HEAD_RATE, SCALE = 32, 1e-4, 1e-3, 16


def fine_tuned(data: DataSet, epochs: int) -> dict:
    """BatchNorm keeps its statistics. The time is that of the training alone."""
    torch.manual_seed(0)
    model, examples = data.learner().model, examples_of(data.train)
    names, size = sorted({row.label for row in data.train}), model.blocks[-1]
    labels, truth = (
        torch.tensor([names.index(row.label) for row in rows]) for rows in (data.train, data.test)
    )
    frozen = data.frozen(data.train)[:, -size:]
    centre = frozen.mean(0)
    means = torch.stack([frozen[labels == label].mean(0) for label in range(len(names))])
    rows = nn.Parameter(functional.normalize(means - centre))

    def logits(features: torch.Tensor) -> torch.Tensor:
        return SCALE * functional.normalize(features - centre) @ rows.T

    start = time.process_time()
    batches = [batch for _ in range(epochs) for batch in _batches(examples)]
    groups = [{"params": model.parameters(), "lr": RATE}, {"params": [rows], "lr": HEAD_RATE}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / len(batches), 1) * (1 - step / len(batches))
    )
    model.train(examples.kind == "text")
    for batch in batches:
        optimizer.zero_grad()
        features = model.backbone(model.encoder(map(examples.read, batch.tolist())))
        functional.cross_entropy(logits(features), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    seconds = time.process_time() - start
    features = read_through(model.eval(), examples_of(data.test), quiet).features[:, -size:]
    return {"accuracy": mean(logits(features).argmax(1) == truth), "seconds": round(seconds)}


def _batches(examples) -> list[torch.Tensor]:
    """Texts go beside those of a like length, as in `learn`."""
    order = torch.randperm(examples.count)
    if examples.kind == "text":
        lengths = torch.tensor([len(text) for text in examples.inputs])
        order = torch.cat([part[lengths[part].argsort()] for part in order.split(32 * BATCH)])
    batches = order.split(BATCH)
    return [batches[at] for at in torch.randperm(len(batches))]
