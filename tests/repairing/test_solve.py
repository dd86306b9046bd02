"""The solve, against least squares on the rows themselves."""

import copy

import pytest
import tiny_language_models as tiny
import torch
import transformers
from repair_cases import counted, lora_tuning, new_text
from torch import nn

import layerkeep as lk
from layerkeep.calling import batch_store
from layerkeep.repairing import merge_check, moments, solve


def moved(model, size=0.1):
    tuned = copy.deepcopy(model)
    for value in tuned.parameters():
        value.data += size * torch.randn_like(value)
    return tuned


def solved(base, tuned, new, old, **options):
    return lk.repair(base, tuned, new=new, old=old, steps=0, report=None, **{"strength": 1} | options)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(5, 3), (5,)),
        (lambda: nn.Linear(5, 3, bias=False), (5,)),
        (lambda: transformers.pytorch_utils.Conv1D(3, 5), (5,)),
        (lambda: nn.Conv2d(2, 3, 3, stride=2, padding=1), (2, 5, 5)),
    ],
)
def test_a_layer_minimises_the_squared_distance_to_each_models_outputs(make, shape, monkeypatch):
    monkeypatch.setattr(solve, "_SHRINKAGE", 0)
    monkeypatch.setattr(merge_check, "_HELD_OUT_SHARE", 0)
    monkeypatch.setattr(solve, "_ELEMENTS_AT_ONCE", 12)
    base = nn.Sequential(make(), nn.Flatten()).double()
    tunings = [moved(base, 0.01) for _ in range(3)]
    inputs = [torch.randn(20 + 10 * n, *shape).double() * torch.rand(shape) + n for n in range(3)]
    pairs = [(model, rows.split(7)) for model, rows in zip(tunings, inputs, strict=True)]
    merged = lk.merge(base, pairs, likelihood="gaussian")

    def steepness(model):
        pairs = zip(tunings, inputs, strict=True)
        loss = sum((model(rows) - own(rows)).square().mean() for own, rows in pairs)
        return torch.cat(
            [part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))]
        ).norm()

    assert steepness(merged) < 1e-4 * steepness(base)


def test_where_old_and_new_inputs_are_alike_the_strength_shares_the_update():
    base = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3))
    tuned, rows = copy.deepcopy(base), [torch.randn(40, 4)]
    for value in (tuned[0].weight, tuned[0].bias, tuned[1].bias):
        value.data += 0.1 * torch.randn_like(value)
    repaired = solved(base, tuned, rows, rows, strength=3)
    for value, before, after in zip(*(model.parameters() for model in (repaired, base, tuned)), strict=True):
        assert torch.allclose(value, before.lerp(after, 1 / 4), atol=1e-5)


def test_a_tokens_row_follows_the_model_that_uses_it():
    base = nn.Sequential(nn.Embedding(4, 3), nn.Flatten())
    tuned = moved(base)
    repaired = solved(base, tuned, [torch.tensor([[0, 1]] * 50)], [torch.tensor([[1, 2]] * 50)])
    shares = torch.tensor([[1], [0.5], [0], [0.5]])
    assert torch.allclose(repaired[0].weight, base[0].weight.lerp(tuned[0].weight, shares), atol=2e-3)


def test_an_adapter_gets_what_its_merged_weights_get():
    base, tuned = lora_tuning()
    old = tiny.written_by(base, 12)
    as_adapter = solved(base, tuned, new_text(), old).merge_and_unload()
    as_whole = solved(base, copy.deepcopy(tuned).merge_and_unload(), new_text(), old)
    torch.testing.assert_close(as_adapter.state_dict(), as_whole.state_dict(), atol=1e-4, rtol=0)


def test_padding_and_limits_on_memory_change_nothing(monkeypatch):
    base, tuned = (
        tiny.llama(tie_word_embeddings=True),
        counted(tiny.llama(tie_word_embeddings=True), 0.003, 5),
    )
    old = tiny.written_by(base, 12)
    plain = solved(base, tuned, new_text(), old)
    assert plain.lm_head.weight is plain.model.embed_tokens.weight

    def padded(tokens):
        return {
            "input_ids": nn.functional.pad(tokens, (0, 3), value=7),
            "attention_mask": nn.functional.pad(torch.ones_like(tokens), (0, 3)),
        }

    held, measure = [], moments.measure_moments
    monkeypatch.setattr(moments, "MOST_BYTES", 1)
    monkeypatch.setattr(batch_store, "MEMORY_BYTES", 0)
    monkeypatch.setattr(
        "layerkeep.repairing.candidates.measure_moments",
        lambda *arguments: held.append(len(arguments[-1])) or measure(*arguments),
    )
    frugal = solved(base, tuned, [padded(batch["input_ids"]) for batch in new_text()], old)
    torch.testing.assert_close(frugal.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    assert held == [1] * 2 * 9  # four inputs in each of two blocks and the head's, for both kinds of data
