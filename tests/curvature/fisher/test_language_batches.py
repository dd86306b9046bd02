"""What language models are really fed and made of, against the same model on plain single samples."""

import pytest
import torch
import torch.nn.functional as F
from keeper_oracles import gradients, shift_, stored
from tiny_language_models import llama, with_lora
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import layerkeep as lk
from layerkeep.calling import objective
from layerkeep.kinds import objective_of


def penalties(model, *datas, **settings):
    keepers = [lk.Keeper(model, **settings) for _ in datas]
    for keeper, data in zip(keepers, datas, strict=True):
        keeper.consolidate(data)
    shift_(model, 0.05)
    return [keeper.penalty().item() for keeper in keepers]


def test_an_adapters_curvature_ignores_padding_and_batching():
    tokens, lengths = torch.randint(40, (4, 7)), [7, 3, 5, 4]
    mask = torch.arange(7) < torch.tensor(lengths).unsqueeze(1)
    labels = tokens.masked_fill(~mask | (torch.arange(7) < 2), -100)
    padded = [{"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}]
    single = [
        {"input_ids": tokens[[at], :size], "labels": labels[[at], :size]} for at, size in enumerate(lengths)
    ]
    first, second = penalties(with_lora(llama()), padded, single)
    assert first == pytest.approx(second, rel=1e-3)


def test_the_documents_of_a_packed_row_do_not_see_each_other():
    model, tokens = llama().eval(), torch.randint(40, (1, 9))
    packed = {"input_ids": tokens, "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])}
    apart = [model(input_ids=part).logits[0, :-1] for part in tokens.split([4, 5], 1)]
    torch.testing.assert_close(objective_of(model).predict(packed).scored.rows, torch.cat(apart))


def with_torchs_norm():
    model = llama()
    model.model.norm = nn.RMSNorm(16)
    return model


@pytest.mark.parametrize(
    "make", [llama, with_torchs_norm, lambda: llama(family="Gemma")], ids=["llama", "torch", "gemma"]
)
def test_rms_norm_and_tied_embeddings_equal_the_loop_with_no_pass_for_each_sample(make):
    model, tokens, sizes = make().eval(), torch.randint(40, (6, 5)), []
    model.lm_head.weight = model.get_input_embeddings().weight
    losses = (
        F.cross_entropy(model(input_ids=row[None]).logits[0, :-1], row[1:], reduction="sum") for row in tokens
    )
    each = [gradients(model, loss) for loss in losses]
    model.lm_head.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    keeper = lk.Keeper(model, importance="empirical-fisher")
    keeper.consolidate([{"input_ids": tokens}])
    expected = {name: sum(found[name].square() for found in each) / 24 for name in each[0]}
    torch.testing.assert_close(stored(keeper), expected, rtol=1e-3, atol=1e-5)
    assert sizes.count(1) < 6


class ShiftedScale(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.randn(3)), use

    def forward(self, inputs):
        return self.use(inputs, 1 + self.weight.double())


@pytest.mark.parametrize("use", [lambda x, scale: x * scale + x / scale, lambda x, scale: x * scale.mul_(2)])
def test_a_shifted_weight_that_is_also_used_in_another_way_equals_the_loop(use):
    model, inputs, targets = ShiftedScale(use), torch.randn(5, 3), torch.randint(3, (5,))
    each = [
        gradients(model, F.cross_entropy(model(x), y))["weight"] for x, y in zip(inputs, targets, strict=True)
    ]
    keeper = lk.Keeper(model, importance="empirical-fisher")
    keeper.consolidate([(inputs, targets)])
    torch.testing.assert_close(stored(keeper)["weight"], torch.stack(each).square().mean(0))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and 2000 in result.shape:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("importance", ["kronecker", "fisher"])
def test_no_tensor_of_tokens_by_vocabulary_is_larger_than_a_chunk(importance, monkeypatch):
    model, data = (
        with_lora(llama(2000), init_lora_weights=False),
        [{"input_ids": torch.randint(2000, (24, 20))}],
    )
    whole, chunked = lk.Keeper(model, importance=importance), lk.Keeper(model, importance=importance)
    whole.consolidate(data, probes=8)
    monkeypatch.setitem(objective._MOST_OUTPUTS, "cpu", 2 * 20 * 2000)
    with LargestTensor() as largest:
        chunked.consolidate(data, probes=8)
        chunked.forecast()
    assert largest.elements == 2 * 20 * 2000
    shift_(model, 0.1)
    assert chunked.penalty().item() == pytest.approx(whole.penalty().item(), rel=1e-3)


def test_the_signs_of_a_wide_row_are_uncorrelated():
    prediction = objective_of(nn.Linear(1, 1100), likelihood="categorical").predict(torch.randn(4000, 1))
    signs = prediction.signs(0, torch.arange(4000).numpy())(slice(None))
    assert (signs.T @ signs / 4000 - torch.eye(1100)).abs().max() < 0.1
