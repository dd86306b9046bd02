import pytest
import torch

from layerkeep.apps.classifier.learning.reservoir import Reservoir
from layerkeep.apps.classifier.learning.validation import deal_folds


def numbers(start, stop):
    """Samples whose input is their label."""
    labels = torch.arange(start, stop)
    return Reservoir(torch.tensor(0), labels[:, None].float(), labels, torch.zeros(len(labels)))


def test_every_sample_of_every_update_is_equally_likely_to_be_kept():
    trials, times_kept = 1500, torch.zeros(20)
    for trial in range(trials):
        memory = Reservoir.empty()
        for update, (start, stop) in enumerate([(0, 3), (3, 15), (15, 20)]):
            memory = memory.offered(numbers(start, stop), None if update else 5, 3 * trial + update)
        assert memory.inputs[:, 0].equal(memory.labels.float())
        times_kept[memory.labels] += 1
    assert (times_kept / trials).tolist() == pytest.approx([0.25] * 20, abs=0.04)


def test_the_capacity_holds_until_it_is_changed():
    assert len(Reservoir.empty().offered(numbers(0, 9), None, 0)) == 0
    memory = Reservoir.empty().offered(numbers(0, 9), 4, 0)
    assert [len(memory.offered(numbers(9, 12), size, 1)) for size in (None, 2, 100, 0)] == [4, 2, 7, 0]


def test_each_class_holds_out_what_it_can_spare():
    labels = torch.arange(5).repeat_interleave(torch.tensor([1, 3, 4, 20, 2000]))
    held = deal_folds(labels, labels >= 0, 0) == 0
    assert labels[held].bincount().tolist() == [0, 0, 1, 3, 100]
    assert held.equal(deal_folds(labels, labels >= 0, 0) == 0)
    assert not held.equal(deal_folds(labels, labels >= 0, 1) == 0)
