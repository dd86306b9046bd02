"""Classes of made-up features, for the tests of heads."""

import torch

from layerkeep.apps.classifier.heads.fitting import cross_validate, fitted_head
from layerkeep.apps.classifier.heads.statistics import Statistics

FEATURES = 6


def clusters(counts, seed=0, apart=2.0, features=FEATURES):
    """Gaussian classes with one stretched covariance. The seed changes only the samples."""
    shape = torch.Generator().manual_seed(99)
    mixing = torch.randn(features, features, generator=shape).double() / 3 + torch.eye(features)
    means = apart * torch.randn(8, features, generator=shape).double()[: len(counts)] + 5
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), features, generator=torch.Generator().manual_seed(seed)).double()
    return means[labels] + noise @ mixing, labels


def named(labels):
    return [(str(label),) for label in labels.tolist()]


def knowing(features, labels):
    return Statistics((features.shape[1],)).adding(features, named(labels))


def head_of(statistics):
    return fitted_head(statistics, cross_validate(statistics))


def predictions(statistics, features):
    return head_of(statistics).scores(features.float()).argmax(1)
