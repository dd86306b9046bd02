import pytest
import torch
from feature_clusters import clusters, head_of, knowing, named, predictions
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.distributions import MultivariateNormal

from layerkeep.apps.classifier.heads.discriminant import Pooled
from layerkeep.apps.classifier.heads.fitting import Setting, cross_validate, row_head
from layerkeep.apps.classifier.heads.forecast import Mistakes, outlook
from layerkeep.apps.classifier.heads.head import familiarity
from layerkeep.apps.classifier.heads.moments import Moments
from layerkeep.apps.classifier.heads.statistics import Statistics


def test_the_head_gives_the_posterior_of_gaussians_with_their_own_covariances():
    features, labels = clusters([400, 5, 120], apart=0.3)
    features[:, :2] *= 30
    statistics = Statistics((2, 4)).adding(features, named(labels))
    groups = [features[labels == label] for label in range(3)]
    scatters = [len(group) * group.T.cov(correction=0) for group in groups]
    variances = sum(scatters).diag() / 522
    prior = torch.cat([part.mean().expand(len(part)) for part in variances.split([2, 4])]).diag()
    shared = (sum(scatters) + 12 * prior) / (522 + 12)
    covariances = torch.stack(
        [shared + scatter / k for scatter, k in zip(scatters, (400, 300, 300), strict=True)]
    )
    densities = MultivariateNormal(torch.stack([group.mean(0) for group in groups]), covariances)
    found = row_head(statistics, Setting(2, 0.5)).probabilities(features.float())
    expected = (0.5 * densities.log_prob(features[:, None])).softmax(1).float()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_with_many_samples_the_linear_head_is_scikit_learns_and_favours_no_class_for_its_size():
    features, labels = clusters([20_000, 2000, 6000], apart=0.7)
    theirs = LinearDiscriminantAnalysis(priors=[1 / 3] * 3).fit(features, labels)
    probes, _ = clusters([300] * 3, seed=1, apart=0.7)
    ours = row_head(knowing(features, labels), Setting(), linear=True).scores(probes.float()).argmax(1)
    assert (ours.numpy() == theirs.predict(probes)).mean() > 0.99


def test_classes_that_differ_only_in_their_spread_are_told_apart():
    labels = torch.arange(2).repeat(600)
    features = torch.randn(1200, 4) * (1 + 9 * torch.eye(4)[labels])
    statistics = knowing(features[:800], labels[:800])
    assert (predictions(statistics, features[800:]) == labels[800:]).double().mean() > 0.85


def test_one_sample_a_class_gives_nearest_means():
    features, labels = clusters([1, 1, 1])
    probes, _ = clusters([20] * 3, seed=1)
    assert predictions(knowing(features, labels), probes).equal(torch.cdist(probes, features).argmin(1))


@pytest.mark.parametrize("each", [3, 12])
def test_rejection_keeps_its_price_where_only_the_means_and_one_scatter_are_known(each):
    own = knowing(*clusters([each] * 8, features=100))
    means = {group: Moments.point(each, moments.mean) for group, moments in own.groups.items()}
    head = head_of(Statistics(own.blocks, means, Pooled(own.scatter, own.freedom)))
    unseen = clusters([200] * 8, seed=1, features=100)[0].float()
    share = (familiarity(unseen, head.centres) < head.thresholds[20]).double().mean()
    assert share.item() == pytest.approx(0.1, abs=0.07)


def test_rejection_turns_away_the_asked_share_of_unseen_samples_although_fitted_ones_look_closer():
    features, labels = clusters([12] * 8, features=100)
    head, unseen = head_of(knowing(features, labels)), clusters([200] * 8, seed=1, features=100)[0]
    shares = [
        (familiarity(rows.float(), head.centres) < head.thresholds[40]).double().mean()
        for rows in (features, unseen)
    ]
    assert shares[0] < 0.08
    assert shares[1].item() == pytest.approx(0.2, abs=0.1)


def test_the_forecast_is_the_accuracy_on_unseen_samples_and_names_what_the_new_class_takes():
    step = 0.3 * clusters([2], seed=7)[0].diff(dim=0)

    def drawn(each, seed):
        features, labels = clusters([each] * 4, seed, apart=1.5)
        features[labels == 3] += features[labels == 0].mean(0) - features[labels == 3].mean(0) + step
        return features, labels

    statistics, (unseen, truth) = knowing(*drawn(300, 0)), drawn(2000, 1)
    checked, answers = cross_validate(statistics), predictions(statistics, unseen)
    ahead = outlook(statistics, checked, {}, old={"0", "1", "2"})
    measured = [(answers[truth == label] == label).double().mean().item() for label in range(4)]
    assert ahead.accuracy.tolist() == pytest.approx(measured, abs=0.05)
    assert ahead.taken_by_new[0] == pytest.approx((answers[truth == 0] == 3).double().mean().item(), abs=0.06)
    assert ahead.taken_by_new[0] > 0.15 and ahead.confusion[0].argmax() == 3

    worse = outlook(statistics, checked, {("1",): Mistakes(real=30), ("3",): Mistakes(expected=30)}, old=())
    assert worse.accuracy[1].item() == pytest.approx(ahead.accuracy[1].item() - 0.1)


def test_a_class_is_as_probable_as_the_sets_of_labels_that_hold_it():
    features, groups = clusters([40, 40, 40], apart=3)
    sets = [("a",), ("a", "b"), ("b",)]
    statistics = Statistics((6,)).adding(features, [sets[group] for group in groups])
    head = head_of(statistics)
    shares = head.scores(features.float()).softmax(1)
    expected = torch.stack([shares[:, :2].sum(1), shares[:, 1:].sum(1)], 1)
    torch.testing.assert_close(head.probabilities(features.float()), expected)
    assert (expected > 0.5).equal(statistics.members[groups].bool())
