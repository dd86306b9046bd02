"""Models whose `forward` a trainer or a user has replaced by one that refers to the model itself."""

import functools
import types

import datasets
import pytest
import tiny_language_models as tiny
import torch
import trl
from accelerate.utils import convert_outputs_to_fp32
from repair_cases import counted, new_text

import layerkeep as lk

OLD = [{"input_ids": torch.randint(15, 38, (10, 8), generator=torch.Generator().manual_seed(0))}]


def llama():
    return tiny.llama(num_hidden_layers=1)


def by_trl(model, folder):
    """Returns the adapter model, as the trainer leaves it."""
    options = {"use_cpu": True, "report_to": [], "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    texts = [" ".join(f"w{token}" for token in row) for row in tiny.counting(1)[0].tolist()]
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), max_steps=4, learning_rate=0.03, **options),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=tiny.tokenizer(),
        peft_config=tiny.lora(),
    )
    trainer.train()
    return trainer.model.eval()


def in_a_closure(model):
    original = model.forward
    model.forward = lambda **batch: original(**batch)


def in_a_default(model):
    model.forward = lambda original=model.forward, **batch: original(**batch)


def in_a_global(model):
    exec("original = model.forward\nmodel.forward = lambda **batch: original(**batch)", {"model": model})


def in_a_partial_of_a_layer(model):
    layer = model.lm_head
    layer.forward = functools.partial(lambda scale, inputs: scale * inputs @ layer.weight.T, 1.0)


def under_accelerates_autocast(model):
    model._original_forward = model.forward
    wrapped = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward.__func__))
    model.forward = types.MethodType(wrapped, model)


def assert_works_on_copies(given, tuned, plain):
    expected, found = tiny.true_drift(llama(), plain, OLD), lk.audit(given, tuned, OLD)
    assert (found.drift, sum(found.layers.values())) == pytest.approx((expected, expected), rel=1e-3)
    repaired = lk.repair(given, tuned, new=new_text(), old=OLD, steps=0, strength=1, report=None)
    assert tiny.true_drift(llama(), repaired, OLD) < 0.9 * expected
    merged, reloaded = lk.merge(llama(), [(tuned, new_text()), (llama(), OLD)], report=None), llama()
    reloaded.load_state_dict(merged.state_dict())
    assert tiny.true_drift(reloaded, merged, OLD) < 1e-6 < tiny.true_drift(plain, merged, OLD)


def test_a_model_straight_from_trl(tmp_path):
    tuned = by_trl(given := llama(), tmp_path)
    assert_works_on_copies(given, tuned, tuned)


@pytest.mark.parametrize(
    "patch", [in_a_closure, in_a_default, in_a_global, in_a_partial_of_a_layer, under_accelerates_autocast]
)
def test_other_patches(patch):
    tuned, plain = (counted(llama(), 0.005, 4) for _ in range(2))
    patch(tuned)
    assert_works_on_copies(llama(), tuned, plain)
