import functools
import operator

import pytest
import torch

from layerkeep.apps.classifier.heads.moments import Moments


def assert_moments_of(moments, rows):
    centred = rows - rows.mean(0)
    assert (moments.count, moments.freedom) == (len(rows), len(rows) - 1)
    assert len(moments.axes) <= min(len(rows) - 1, rows.shape[1])
    torch.testing.assert_close(moments.mean, rows.mean(0))
    torch.testing.assert_close(moments.axes.T @ moments.axes, centred.T @ centred)


@pytest.mark.parametrize("features", [5, 60])
def test_moments_are_those_of_all_samples_however_they_come_and_go(features):
    rows = torch.randn(30, features).double() + 4
    rows[7] = rows[8]
    joined = functools.reduce(operator.add, map(Moments.of, rows.split([1, 1, 3, 25])))
    assert_moments_of(joined, rows)
    torch.testing.assert_close(joined.stand_ins(9), Moments.of(rows.flip(0)).stand_ins(9))
    for gone in (1, 8, 29):
        assert_moments_of(joined.without(rows[:gone]), rows[gone:])
    assert_moments_of(joined.without(rows) + Moments.of(rows[:4]), rows[:4])


def test_stand_ins_could_have_been_the_samples_and_are_none_of_them():
    rows = torch.randn(12, 20).double()
    moments = Moments.of(rows)
    others = moments.stand_ins(100)
    assert len(others) == 11
    assert_moments_of(moments, torch.cat([others, 12 * moments.mean[None] - others.sum(0)]))
    assert torch.cdist(others, rows).min() > 1
