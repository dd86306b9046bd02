import copy
import math

import pytest
import tiny_language_models as tiny
import torch
from repair_cases import accuracy, counted, drifts, grown_classifier, lora_tuning, new_text, snapshot
from scipy import stats
from torch import nn

import layerkeep as lk


def test_a_classifiers_figures_equal_those_of_a_plain_loop_whatever_the_batching():
    base, tuned, (inputs, labels), _ = grown_classifier()
    before, each = snapshot(base, tuned), drifts(base, tuned, inputs)
    found = lk.audit(
        base, tuned, list(zip(inputs.split(50), labels.split(50), strict=True)), classes="abcdef"
    )

    assert found.drift == pytest.approx(each.mean().item(), rel=1e-4)
    interval = stats.t.interval(0.95, len(each) - 1, each.mean(), stats.sem(each))
    assert found.interval == pytest.approx(interval, rel=1e-4)
    assert found.accuracy == pytest.approx([accuracy(model, inputs, labels) for model in (base, tuned)])
    assert [change.index for change in found.changes] == each.topk(10).indices.tolist()
    worst = inputs[found.changes[0].index][None]
    assert found.changes[0].before.startswith("abcdef"[base(worst).argmax()])
    assert found.changes[0].after.startswith("abcdef"[tuned(worst).argmax()])
    assert sum(found.layers.values()) == pytest.approx(found.drift)
    assert lk.audit(base, tuned, [inputs]).layers == pytest.approx(found.layers, rel=1e-3)
    assert snapshot(base, tuned) == before


def test_each_layer_has_the_drift_of_its_own_update_and_its_hessians_eigenvalue():
    base = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2, bias=False))
    tuned, only_first = copy.deepcopy(base), copy.deepcopy(base)
    for model in (tuned, only_first):
        model[0].weight.data += 0.5
    tuned[4].weight.data[0] += 1
    inputs, labels = torch.randn(30, 3), torch.randint(2, (30,))
    found = lk.audit(base, tuned, [(inputs, labels)], layers="module", eigenvalues=True)

    alone = drifts(base, only_first, inputs).mean().item()
    assert (found.alone["0"], found.alone["2"]) == pytest.approx((alone, 0), rel=1e-3)
    assert found.moved == pytest.approx({"0": 0.5 * 12**0.5, "2": 0, "4": 2})
    assert found.fragility["0"] == pytest.approx(2 * alone / 3, rel=1e-3) and found.fragility["2"] is None
    hessian = torch.autograd.functional.hessian(
        lambda weight: nn.functional.cross_entropy(base[:4](inputs) @ weight.T, labels), base[4].weight
    )
    assert found.eigenvalues["4"] == pytest.approx(
        torch.linalg.eigvalsh(hessian.view(8, 8))[-1].item(), rel=0.02
    )


def test_changed_batchnorm_statistics_alone_are_an_update():
    base, _, (inputs, _), (other, _) = grown_classifier()
    tuned = copy.deepcopy(base).train()
    tuned(3 * other)
    found = lk.audit(base, tuned, [inputs], layers="module")
    assert tuned.training
    assert found.layers["1"] == pytest.approx(drifts(base, tuned.eval(), inputs).mean().item(), rel=1e-3)


def test_a_language_model_needs_no_data_and_an_adapter_equals_its_merged_weights():
    base, tuned = lora_tuning()
    found = lk.audit(base, tuned, tokenizer=tiny.tokenizer(), samples=12)
    text = lk.self_generated(base, tiny.tokenizer(), samples=12, length=32)
    assert found.drift == pytest.approx(tiny.true_drift(base, tuned, text), rel=1e-3)
    assert found.self_generated and found.perplexity is None and found.accuracy is None

    whole = lk.audit(base, copy.deepcopy(tuned).merge_and_unload(), text)
    assert found.layers == pytest.approx(whole.layers, rel=1e-3)
    assert found.moved == pytest.approx(whole.moved, rel=1e-3)
    # PEFT puts its adapters into the very model that it was given, which a user may well pass as the base.
    assert lk.audit(tuned.get_base_model(), tuned, text).drift == pytest.approx(found.drift, rel=1e-4)


def test_real_text_gives_perplexities_and_the_token_that_changed_most():
    base, tuned = lora_tuning()
    tokens, words = torch.randint(4, 40, (3, 8)), tiny.tokenizer()
    found = lk.audit(base, tuned, [{"input_ids": tokens}], tokenizer=words, eigenvalues=True)
    losses = [model(input_ids=tokens, labels=tokens).loss.item() for model in (base, tuned)]
    assert found.perplexity == pytest.approx(list(map(math.exp, losses)), rel=1e-4)
    assert found.eigenvalues["model.layers.0"] > 0

    row = tokens[found.changes[0].index]
    old, new = (model(input_ids=row[None]).logits[0, :-1].log_softmax(1) for model in (base, tuned))
    place = (old.exp() * (old - new)).sum(1).argmax()
    assert found.changes[0].input == words.decode(row[: place + 1])
    assert found.changes[0].after.startswith(repr(words.decode([new[place].argmax()])))


def test_an_unchanged_model_has_no_drift_also_in_another_precision():
    base = tiny.llama().bfloat16().float()
    assert lk.audit(base, copy.deepcopy(base), new_text()).drift == 0
    assert not any(lk.audit(tiny.llama(), tiny.llama().bfloat16(), new_text()).moved.values())


def _unrelated():
    model = tiny.llama()
    for value in model.parameters():
        value.data.normal_()
    return model


def _broken():
    model = tiny.llama()
    model.lm_head.weight.data[0, 0] = math.nan
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny.llama(intermediate_size=8), "do not belong together.*gate_proj"),
        (lambda: tiny.llama(num_hidden_layers=1), "do not belong together.*lacks"),
        (lambda: tiny.llama(size=30), "do not belong together"),
        (_unrelated, "unrelated weights"),
        (_broken, "lm_head.weight is NaN"),
        (lambda: "folder", "not a torch.nn.Module"),
    ],
)
def test_models_that_do_not_belong_together_are_refused(make, message):
    with pytest.raises(lk.LayerkeepError, match=message):
        lk.audit(tiny.llama(), make(), new_text())


def test_one_object_as_both_models_is_refused():
    model = tiny.llama()
    with pytest.raises(lk.LayerkeepError, match="one object"):
        lk.audit(model, model, new_text())


def test_an_adapter_on_other_weights_has_its_true_drift_and_no_repair():
    tuned = tiny.with_lora(counted(tiny.llama(), steps=1), init_lora_weights=False)
    expected = tiny.true_drift(tiny.llama(), tuned, new_text())
    assert lk.audit(tiny.llama(), tuned, new_text()).drift == pytest.approx(expected, rel=1e-3)
    with pytest.raises(lk.LayerkeepError, match="sits on other weights"):
        lk.repair(tiny.llama(), tuned, new=new_text(), old=new_text())


def test_missing_or_unfit_data_is_named():
    base, tuned, *_ = grown_classifier()
    with pytest.raises(lk.LayerkeepError, match="Only a language model"):
        lk.audit(base, tuned)
    with pytest.raises(lk.LayerkeepError, match="fails on this data"):
        lk.audit(base, tuned, [torch.randn(4, 7)])
    with pytest.raises(lk.LayerkeepError, match="tokenizer="):
        lk.audit(*lora_tuning())
    with pytest.raises(lk.LayerkeepError, match="has the token 41"):
        lk.audit(*lora_tuning(), [*new_text(), {"input_ids": torch.tensor([[5, 41]])}])
