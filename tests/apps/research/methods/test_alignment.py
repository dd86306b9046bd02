import math

import numpy as np
import pytest
import torch
from torch import nn

from layerkeep.apps.research.methods.alignment import ClassGaussians, align, normalised_loss
from layerkeep.models.classifier import cosine_heads, side_by_side


def test_the_statistics_are_each_classs_mean_and_covariance_plus_the_ridge():
    features, labels = torch.randn(20, 3) * torch.tensor([1, 5, 0.1]), torch.arange(20) % 2 + 4
    statistics = ClassGaussians()
    statistics.add_task(features, labels)
    for place, label in enumerate((4, 5)):
        own, factor = features[labels == label].numpy(), statistics.factors[0][place]
        np.testing.assert_allclose(statistics.means[0][place], own.mean(0), atol=1e-6)
        np.testing.assert_allclose(factor @ factor.T, np.cov(own.T) + 1e-4 * np.eye(3), rtol=1e-4, atol=1e-6)


def test_draws_follow_the_gaussians_with_older_means_shrunk():
    mixing = torch.tensor([[1.0, 0.8], [0.0, 0.5]])
    features = 10 + torch.randn(50, 2) @ mixing
    statistics = ClassGaussians()
    for _ in range(2):
        statistics.add_task(features, torch.zeros(50))
    drawn, labels = statistics.draw(40_000, torch.Generator().manual_seed(0))
    for label, shrink in enumerate((0.95, 1.0)):
        own = drawn[labels == label]
        torch.testing.assert_close(own.mean(0), shrink * features.mean(0), atol=0.03, rtol=0)
        torch.testing.assert_close(own.T.cov(), features.T.cov(), atol=0.03, rtol=0)


def test_the_loss_divides_by_a_tenth_of_the_mean_norm_over_tasks():
    # The norms are 5 and 1, so the logits are divided by 0.3.
    loss = normalised_loss([torch.tensor([[3.0, 4.0]]), torch.tensor([[-1.0]])], torch.tensor([0]))
    assert loss.item() == pytest.approx(math.log(sum(math.exp(z / 0.3) for z in (3, 4, -1))) - 3 / 0.3)


@pytest.mark.parametrize("cosine", [False, True])
def test_a_task_of_one_class_of_one_sample_with_768_features_is_learned(cosine):
    features, statistics = torch.randn(3, 768), ClassGaussians()
    statistics.add_task(features[:2], torch.arange(2))
    statistics.add_task(features[2:], torch.tensor([2]))
    sizes = (2, 1, 5)
    heads = cosine_heads(768, sizes) if cosine else nn.ModuleList(nn.Linear(768, size) for size in sizes)
    future = heads[2].weight.clone()
    align(heads, statistics, epochs=5, lr=0.01, seed=0)
    assert side_by_side(heads, range(2), features).argmax(1).tolist() == [0, 1, 2]
    assert torch.equal(heads[2].weight, future)
