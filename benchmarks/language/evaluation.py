"""What a tuned model learned and what it lost, measured with none of layerkeep's code."""

from collections.abc import Iterator

import torch
from texts import UNSCORED, Row, collate
from torch import Tensor, nn

ROWS_AT_ONCE = 4


def predictions(model: nn.Module, rows: list[Row]) -> Iterator[tuple[Tensor, Tensor]]:
    """Log-probabilities over the vocabulary at the scored positions, with the tokens that follow."""
    rows = sorted(rows, key=lambda row: len(row.tokens))
    for start in range(0, len(rows), ROWS_AT_ONCE):
        batch = collate(rows[start : start + ROWS_AT_ONCE])
        targets = batch.pop("labels")[:, 1:]
        is_scored = targets != UNSCORED
        hidden = model.get_decoder()(**batch, use_cache=False).last_hidden_state[:, :-1]
        yield model.get_output_embeddings()(hidden[is_scored]).log_softmax(1), targets[is_scored]


def mean_loss(model: nn.Module, rows: list[Row]) -> float:
    losses = [nn.functional.nll_loss(*pair, reduction="none") for pair in predictions(model, rows)]
    return torch.cat(losses).mean().item()


class OldText:
    """Passages with the base model's predictions on them."""

    def __init__(self, base: nn.Module, rows: list[Row]) -> None:
        self.rows = rows
        self.probabilities, self.entropies = [], []
        for log_probabilities, _ in predictions(base, rows):
            self.probabilities.append(log_probabilities.exp())
            self.entropies.append(-log_probabilities.mul_(self.probabilities[-1]).sum(1))

    def drift(self, model: nn.Module) -> float:
        """The mean KL divergence from the base model to `model`, in nats a token."""
        pairs = zip(self.probabilities, predictions(model, self.rows), strict=True)
        cross_entropies = [-tuned.mul_(base).sum(1) for base, (tuned, _) in pairs]
        return (torch.cat(cross_entropies) - torch.cat(self.entropies)).mean().item()
