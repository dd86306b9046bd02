import pytest

from layerkeep.apps.research.runs.results import score


def metrics(*arguments):
    return score(*arguments).model_dump(exclude={"accuracy_matrix"})


def test_each_metric_on_a_case_worked_by_hand():
    # Task 1 peaks after task 2, so forgetting and backward transfer differ.
    matrix = [[0.8, 0.3, None], [0.9, 0.7, 0.2], [0.5, 0.6, 1.0]]
    assert metrics(matrix, [10, 10, 20], [0.1, 0.1, 0.1]) == pytest.approx(
        {
            "average_accuracy": 0.7,
            "forgetting": (0.4 + 0.1) / 2,
            "backward_transfer": (-0.3 - 0.1) / 2,
            "forward_transfer": (0.2 + 0.1) / 2,
            "learning_accuracy": 2.5 / 3,
            "last_accuracy": (5 + 6 + 20) / 40,
            "incremental_accuracy": (0.8 + 0.8 + 0.775) / 3,
        }
    )


def test_a_task_that_ends_at_its_best_has_negative_forgetting():
    assert score([[0.5, None], [0.7, 0.9]], [1, 1]).forgetting == pytest.approx(-0.2)


def test_accuracy_from_before_a_task_was_learned_is_not_forgotten():
    assert score([[0.5, 0.9, None], [0.5, 0.6, 0.1], [0.5, 0.6, 0.7]], [1, 1, 1]).forgetting == 0


def test_after_one_task_nothing_is_forgotten_or_transferred():
    scores = score([[0.8, 0.3]], [1, 1], [0.1, 0.1])
    assert scores.average_accuracy == 0.8
    assert scores.forgetting is scores.backward_transfer is scores.forward_transfer is None


def test_joint_training_has_only_final_metrics():
    found = metrics([[None, None], [0.6, 0.9]], [2, 1], [0.1, 0.1])
    defined = {name: value for name, value in found.items() if value is not None}
    assert defined == pytest.approx({"average_accuracy": 0.75, "last_accuracy": 0.7})
