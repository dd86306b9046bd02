import itertools

import pytest
import torch

from layerkeep import LayerkeepError
from layerkeep.apps.research.datasets.streams import build_stream
from layerkeep.data.datasets.dataset import Dataset
from layerkeep.data.examples import Examples
from layerkeep.data.samples import JoinedSamples, OrderedBatches, shuffled_indices

CPU = torch.device("cpu")
MEAN, STD = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([2.0, 4.0, 8.0])


def numbered(numbers):
    """Channel 0 holds the image's number, channel 1 the pixel's place, and channel 2 twice that."""
    place = torch.arange(12).view(1, 3, 4).expand(len(numbers), 3, 4)
    pixels = torch.stack([numbers.view(-1, 1, 1).expand_as(place), place, 2 * place], dim=-1)
    return Examples("array", pixels.to(torch.uint8), numbers % 6)


DATASET = Dataset(
    "numbered", numbered(torch.arange(120)), numbered(torch.arange(120, 180)), 6, (1, 2, 3), (2, 4, 8)
)


def stream(**changes):
    settings = {"kind": "split", "scenario": "task", "tasks": 3, "validation": 0.25, "seed": 0}
    return build_stream(DATASET, **settings | changes)


def pixels_of(inputs):
    return (inputs * STD[:, None, None] + MEAN[:, None, None]).long()


def content(samples):
    inputs, labels = samples.batch(torch.arange(len(samples)), CPU)
    return pixels_of(inputs), labels


def numbers(samples):
    return content(samples)[0][:, 0, 0, 0].tolist()


def test_validation_is_cut_from_each_class_of_the_training_data():
    for index, task in enumerate(stream().tasks):
        mine = [number for number in range(180) if number % 6 // 2 == index]
        assert sorted(numbers(task.train) + numbers(task.validation)) == mine[:40]
        assert numbers(task.test) == mine[40:]
        assert content(task.validation)[1].bincount().tolist() == [5, 5]


@pytest.mark.parametrize(
    ("scenario", "label", "head_sizes", "heads"),
    [
        ("task", lambda number: number % 2, [2, 2, 2], [1]),
        ("domain", lambda number: number % 2, [2], [0]),
        ("class", lambda number: number % 6, [2, 2, 2], [0, 1, 2]),
    ],
)
def test_the_scenario_decides_labels_and_heads(scenario, label, head_sizes, heads):
    built = stream(scenario=scenario)
    assert built.head_sizes == head_sizes
    assert list(built.heads(1, learned=3)) == heads
    for task in built.tasks:
        assert content(task.test)[1].tolist() == [label(number) for number in numbers(task.test)]


def test_an_increment_deals_out_the_classes_and_the_last_task_takes_the_rest():
    assert stream(tasks=None, increment=4).head_sizes == [4, 2]
    assert stream(tasks=2, increment=1).head_sizes == [1, 1]


def test_class_order_1993_is_the_published_one_and_labels_follow_it():
    images = Examples("array", numbered(torch.arange(100)).inputs, torch.arange(100))
    dataset = Dataset("hundred", images, images, 100, (1, 2, 3), (2, 4, 8))
    settings = {"kind": "split", "scenario": "class", "tasks": 2, "validation": 0, "seed": 0}
    first, second = build_stream(dataset, increment=5, class_order=1993, **settings).tasks
    assert first.classes + second.classes == (68, 56, 78, 8, 23, 84, 90, 65, 74, 76)
    labels = dict(zip(numbers(second.test), content(second.test)[1].tolist(), strict=True))
    assert labels == {84: 5, 90: 6, 65: 7, 74: 8, 76: 9}


def test_a_permuted_task_moves_whole_pixels_alike_in_all_its_splits():
    orders = []
    for task in stream(kind="permuted", scenario="domain").tasks:
        pixels = torch.cat([content(split)[0] for split in (task.train, task.validation, task.test)])
        assert torch.equal(pixels[:, 2], 2 * pixels[:, 1])
        (order,) = pixels[:, 1].flatten(1).unique(dim=0).tolist()
        assert sorted(order) == list(range(12))
        orders.append(tuple(order))
    assert orders[0] == tuple(range(12))
    assert len(set(orders)) == 3


def test_permuted_tasks_are_new_classes_in_the_class_scenario():
    last = stream(kind="permuted", scenario="class").tasks[-1]
    assert content(last.test)[1].unique().tolist() == list(range(12, 18))


def test_the_seed_chooses_the_validation_images_but_not_the_test_images():
    first, again, other = (stream(seed=seed, test_per_class=3).tasks[0] for seed in (0, 0, 1))
    assert numbers(first.validation) == numbers(again.validation) != numbers(other.validation)
    assert numbers(first.test) == numbers(other.test)


def test_limits_hold_for_each_class():
    task = stream(train_per_class=8, test_per_class=3).tasks[0]
    assert (len(task.train), len(task.validation), len(task.test)) == (12, 4, 6)


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"tasks": 4}, "one of 1, 2, 3, 6"),
        ({"train_per_class": 1}, "Lower data.validation"),
        ({"increment": 3}, "make only 2 tasks"),
        ({"kind": "domains"}, "has no domains"),
    ],
)
def test_an_impossible_stream_names_the_remedy(changes, remedy):
    with pytest.raises(LayerkeepError, match=remedy):
        stream(**changes)


def test_shuffled_epochs_are_full_batches_without_repeats():
    first, second = torch.cat(list(itertools.islice(shuffled_indices(30, 7, seed=0), 8))).view(2, 28)
    assert len(first.unique()) == len(second.unique()) == 28
    assert not torch.equal(first, second)


def test_a_task_smaller_than_a_batch_is_one_batch():
    assert len(next(shuffled_indices(30, 64, seed=0))) == 30


def test_ordered_batches_cover_every_sample_each_time():
    batches = OrderedBatches(stream().tasks[0].train, 7, CPU)
    assert [len(labels) for _ in range(2) for _, labels in batches] == [7, 7, 7, 7, 2] * 2


def test_joined_samples_come_in_the_order_asked_for():
    parts = [task.test for task in stream().tasks]
    everything = [number for part in parts for number in numbers(part)]
    indices = torch.randperm(60)[:25]
    inputs, labels = JoinedSamples(parts, [0, 2, 4]).batch(indices, CPU)
    assert pixels_of(inputs)[:, 0, 0, 0].tolist() == [everything[index] for index in indices]
    assert labels.tolist() == [everything[index] % 6 for index in indices]
