"""A protected step does not make a device wait, and its operations do not grow with the model's depth."""

import pytest
import tiny_language_models as language
import torch
from device_cases import OPTIMIZERS, PROTECTIONS, network, protected, train, trainable
from step_counts import StepCounts

import layerkeep as lk

STEPS = 8
MORE = {"bfloat16": {"dtype": torch.bfloat16}, "resting in bfloat16": {"state_dtype": torch.bfloat16}}


def counted(device, optimizer, **settings):
    """Over one whole interval between Kronecker updates, late in a task."""
    model, keeper = protected(device, **settings)
    stepper = OPTIMIZERS[optimizer](trainable(model), fused=True)
    counts = StepCounts(keeper, stepper, model)
    train(model, stepper, 1)
    keeper._protector.training.steps = 40
    with counts:
        train(model, stepper, STEPS)
    counts.handle.remove()
    assert counts.operators.total() > STEPS
    return +counts.reads, counts.operators.total()


@pytest.mark.parametrize(
    ("protection", "optimizer"),
    [(name, "adam") for name in ("probes", "lora and probes", "resting in bfloat16")]
    + [("probes", "sgd"), ("fisher", "sgd")],
)
def test_a_step_reads_nothing_back(protection, optimizer, device):
    assert not counted(device, optimizer, **(PROTECTIONS | MORE)[protection])[0]


def test_nor_does_the_kl_term_of_a_language_model(device):
    model = language.with_lora(language.llama(300)).to(device)
    keeper, optimizer = language.protected(model), language.adam(model, fused=True)
    counts, batches = StepCounts(keeper, optimizer, model), [rows.to(device) for rows in language.counting(3)]
    language.train(model, optimizer, batches[:1])
    with counts:
        language.train(model, optimizer, batches[1:])
    assert keeper._protector.training.probes_used and not +counts.reads


@pytest.mark.parametrize("importance", ["si", "rwalk"])
def test_recording_the_path_reads_nothing_and_does_not_grow_with_the_depth(importance, device):
    operators = []
    for model in (network(depth).to(device) for depth in (1, 3)):
        stepper = OPTIMIZERS["sgd"](trainable(model))
        counts = StepCounts(lk.Keeper(model, importance=importance), stepper, model)
        train(model, stepper, 1)
        with counts:
            train(model, stepper, 1)
        assert not +counts.reads
        operators.append(counts.operators.total())
    assert operators[0] == operators[1] > 0


def test_the_counting_sees_a_read(device):
    model, keeper = protected(device, importance="l2")
    stepper = OPTIMIZERS["sgd"](trainable(model))
    counts = StepCounts(keeper, stepper, model)
    counts._in_hook, numbers = True, torch.ones(2, device=device)
    with counts:
        numbers.sum().item(), numbers.tolist(), numbers[numbers > 0], numbers.equal(numbers)
    assert counts.reads.total() == 4


def test_a_budget_reads_once_for_each_strength_that_it_tries(device):
    reads, _ = counted(device, "adam", budget=10)
    assert reads == {"tolist": STEPS // 8}


@pytest.mark.parametrize("protection", ["kronecker", "fisher", "lora", "bfloat16"])
def test_a_deeper_model_takes_no_more_operations(protection, device):
    shallow, deep = (
        counted(device, "adam", depth=depth, **(PROTECTIONS | MORE)[protection]) for depth in (3, 5)
    )
    assert deep == shallow and not deep[0]
