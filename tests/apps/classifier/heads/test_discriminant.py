import pytest
import torch
from feature_clusters import FEATURES, clusters, head_of, knowing, named, predictions
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.distributions import MultivariateNormal
from torch.nn.functional import linear

from layerkeep.apps.classifier.heads.discriminant import Pooled, discriminant, fitted_scale, inherit
from layerkeep.apps.classifier.heads.moments import Moments
from layerkeep.apps.classifier.heads.statistics import Statistics


def test_the_head_gives_the_posterior_of_equally_likely_gaussians():
    features, labels = clusters([30, 5, 12], apart=0.5)
    statistics = knowing(features, labels)
    means, covariance = statistics.means_and_offsets[0], statistics.covariance
    densities = MultivariateNormal(means, covariance).log_prob(features[:, None])
    torch.testing.assert_close(
        linear(features, *discriminant(means, covariance)).softmax(1), densities.softmax(1)
    )


def test_the_fitted_scale_undoes_a_known_overconfidence():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 4, generator=generator).double()
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    assert fitted_scale(10 * logits, labels) == pytest.approx(0.1, rel=0.13)


def test_a_few_right_answers_do_not_make_the_head_certain():
    logits, labels = 100 * torch.eye(2).double(), torch.arange(2)
    assert (fitted_scale(logits, labels) * logits).softmax(1).max() < 0.9


def test_one_wrong_held_out_sample_barely_changes_the_scale():
    logits, labels = 3 * torch.eye(3).repeat(10, 1), torch.arange(3).repeat(10)
    pooled = Pooled(torch.eye(2), 1).validated(logits, labels)
    assert 0.8 < pooled.validated(logits[:1], labels[-1:]).scale / pooled.scale < 1


def inheriting(calibration_counts):
    """A head trained on three classes, taken over from a little calibration data."""
    trained = LinearDiscriminantAnalysis().fit(*clusters([300, 100, 200], seed=1))
    weight, bias = 3 * torch.tensor(trained.coef_) + 1, 3 * torch.tensor(trained.intercept_)
    groups = {(name,): Moments.point(0, torch.zeros(FEATURES)) for name in "012"}
    pooled = inherit(weight, bias, *clusters(calibration_counts, seed=2))
    return Statistics((FEATURES,), groups, pooled), weight, bias


@pytest.mark.parametrize("calibration_counts", [[10, 10, 10], [25, 5, 0]])
def test_inherited_classes_keep_their_ranking_and_compete_fairly_with_new_ones(calibration_counts):
    head, weight, bias = inheriting(calibration_counts)
    features, labels = clusters([0, 0, 0, 60, 60], seed=3)
    head = head.adding(features, named(labels))

    probes, truth = clusters([200] * 5, seed=4)
    ranking = head_of(head).scores(probes.float())[:, :3].argsort(1)
    assert ranking.equal(linear(probes, weight, bias).argsort(1))
    joint = LinearDiscriminantAnalysis().fit(*clusters([200] * 5, seed=5)).score(probes, truth)
    assert (predictions(head, probes) == truth).double().mean() > joint - 0.08


def test_many_later_samples_of_inherited_classes_outweigh_their_rows():
    head, _, _ = inheriting([10, 10, 10])
    features, labels = clusters([3000] * 3, seed=3)
    swapped = (labels + 1) % 3
    head = head.adding(features, named(swapped))
    agreed = predictions(head, features) == predictions(knowing(features, swapped), features)
    assert agreed.double().mean() > 0.98


def test_inherited_classes_can_be_removed_and_merged():
    statistics, weight, bias = inheriting([10, 10, 10])
    features, labels = clusters([0, 0, 0, 60], seed=3)
    statistics = statistics.adding(features, named(labels))
    probes, truth = clusters([200] * 4, seed=4)
    removed = statistics.relabelled({("0",): ()})
    ranking = head_of(removed).scores(probes.float())[:, :2].argsort(1)
    assert ranking.equal(linear(probes, weight, bias)[:, 1:].argsort(1))
    torch.testing.assert_close(removed.means_and_offsets[0], statistics.means_and_offsets[0][1:])

    merged = statistics.relabelled({("1",): ("0",)})
    assert merged.classes == ["0", "2", "3"]
    assert (predictions(merged, probes) == (truth - 1).clamp(min=0)).double().mean() > 0.85
