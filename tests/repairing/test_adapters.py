"""The forms in which PEFT and Transformers leave a tuning, against a plain comparison of the two models."""

import copy
import warnings

import peft
import pytest
import tiny_language_models as tiny
import torch
import transformers
from repair_cases import counted, lora_tuning, new_text, snapshot
from torch.nn.utils import parameters_to_vector

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")

OLD = [{"input_ids": torch.randint(15, 38, (10, 8), generator=torch.Generator().manual_seed(0))}]
QUICK = {"new": new_text(), "old": OLD, "samples": 10, "strength": 0.3, "report": None}


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=40, initializer_range=0.3, **sizes)
    )


def llama():
    return tiny.llama(num_hidden_layers=1)


def tied():
    return tiny.llama(num_hidden_layers=1, tie_word_embeddings=True)


def tuning(model, config):
    torch.manual_seed(0)
    return counted(peft.get_peft_model(model, config), steps=4)


IA3 = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
ON_BOTH_ENDS = tiny.lora(target_modules=["embed_tokens", "lm_head", "v_proj"])


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (gpt2, tiny.lora(use_dora=True)),
        (llama, tiny.lora(use_dora=True, target_modules=["embed_tokens", "up_proj"])),
        (llama, tiny.lora(use_rslora=True, modules_to_save=["lm_head", "norm"])),
        (tied, ON_BOTH_ENDS),
    ],
)
def test_an_adapter_is_repaired_in_its_own_form(make, config):
    wrapped, fronts = make(), []
    tuned = tuning(wrapped, copy.deepcopy(config))
    before = snapshot(tuned)
    with warnings.catch_warnings(action="error", category=lk.LayerkeepWarning):
        repaired = lk.repair(wrapped, tuned, **QUICK | {"steps": 2, "report": fronts.append})
    assert snapshot(tuned) == before and repaired.state_dict().keys() == tuned.state_dict().keys()
    assert min(point.gain for point in fronts[0].points) > 0.8
    drifts = [tiny.true_drift(make(), model, OLD) for model in (tuned, repaired)]
    assert drifts[1] < 0.8 * drifts[0]
    audited = [lk.audit(wrapped, model, OLD).drift for model in (tuned, repaired)]
    assert audited == pytest.approx(drifts, rel=1e-3)
    undone = lk.repair(wrapped, tuned, **QUICK | {"steps": 0, "strength": 1e8})
    assert tiny.true_drift(make(), undone, OLD) < 1e-3 * drifts[0]


def test_doras_factors_are_solved_on_the_layers_real_inputs():
    solved = []
    for use_dora in (False, True):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(llama(), tiny.lora(use_dora=use_dora, target_modules=["v_proj"]))
        layer = counted(tuned, steps=1).get_base_model().model.layers[0].self_attn.v_proj
        after = lk.repair(llama(), tuned, steps=0, **QUICK).get_base_model().model.layers[0].self_attn.v_proj
        solved.append((layer.lora_A.default.weight, after.lora_A.default.weight))
    torch.testing.assert_close(*solved, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        IA3,
        tiny.lora(init_lora_weights="pissa"),
        tiny.lora(init_lora_weights="OLoRA"),
        tiny.lora(trainable_token_indices=[10, 20]),
    ],
)
def test_any_other_adapter_that_merges_is_audited_and_its_repair_is_refused(config):
    tuned = tuning(llama(), config)
    assert lk.audit(llama(), tuned, OLD).drift == pytest.approx(
        tiny.true_drift(llama(), tuned, OLD), rel=1e-2
    )
    with pytest.raises(lk.LayerkeepError, match="merge_and_unload"):
        lk.repair(llama(), tuned, **QUICK)


@pytest.mark.parametrize("options", [{"init_lora_weights": "pissa"}, {"bias": "all"}])
def test_a_base_whose_weights_peft_changed_is_refused(options):
    wrapped = gpt2()
    with pytest.raises(lk.LayerkeepError, match="Load the base again"):
        lk.audit(wrapped, tiny.with_lora(wrapped, **options), OLD)


def test_a_base_may_have_an_adapter_of_its_own_in_an_audit():
    first, second = lora_tuning()[1], tiny.with_lora(tiny.llama(), init_lora_weights=False)
    assert lk.audit(first, second, OLD).drift == pytest.approx(tiny.true_drift(first, second, OLD), rel=1e-3)
    with pytest.raises(lk.LayerkeepError, match="adapter of its own"):
        lk.repair(first, second, **QUICK)


def test_an_adapter_that_is_not_in_use_stays_as_it_is():
    base, tuned = lora_tuning()
    tuned = copy.deepcopy(tuned)
    tuned.add_adapter("idle", tiny.lora(init_lora_weights=False))
    repaired = lk.repair(base, tuned, steps=0, **QUICK).state_dict()
    assert all(value.equal(repaired[name]) for name, value in tuned.state_dict().items() if "idle" in name)
    assert lk.audit(base, tuned, OLD).moved == lk.audit(*lora_tuning(), OLD).moved


def test_an_adapter_on_tied_embeddings_merges_into_two_weights():
    tuned, other = tuning(tied(), ON_BOTH_ENDS), tied()
    assert tiny.true_drift(tuned, lk.merge(tied(), [(tuned, OLD), (tuned, OLD)]), OLD) < 1e-5
    merged = lk.merge(tied(), [(other, OLD), (tuned, new_text())])
    assert not merged.config.tie_word_embeddings and other.lm_head.weight is other.model.embed_tokens.weight


def test_a_vocabulary_may_lose_its_spare_rows():
    base, cut = tied(), tied()
    cut.resize_token_embeddings(38)
    tuned, before = counted(copy.deepcopy(cut), 0.005, 4), snapshot(base)
    assert lk.audit(base, tuned, OLD).drift == pytest.approx(tiny.true_drift(cut, tuned, OLD), rel=1e-3)
    assert lk.repair(base, tuned, steps=0, **QUICK).config.vocab_size == 38
    assert lk.merge(base, [(tuned, OLD), (cut, OLD)]).config.vocab_size == 38
    assert snapshot(base) == before


@pytest.mark.filterwarnings("ignore:.*(eva|EVA)")
@pytest.mark.parametrize(
    "start", [True, "gaussian", "eva", "orthogonal", "mica", "nora", "OLoRA", "pissa_niter_2"]
)
def test_the_wrapped_model_is_a_base_exactly_where_its_weights_stayed(start):
    wrapped, before = llama(), llama().model.layers[0].mlp.down_proj.weight
    untrained = tiny.with_lora(wrapped, init_lora_weights=start, target_modules=["down_proj"])
    assert lk.audit(llama(), untrained, OLD).drift < 1e-4
    if wrapped.model.layers[0].mlp.down_proj.base_layer.weight.equal(before):
        assert lk.audit(wrapped, untrained, OLD).drift < 1e-4
    else:
        with pytest.raises(lk.LayerkeepError, match="Load the base again"):
            lk.audit(wrapped, untrained, OLD)


def test_an_adapter_on_fused_experts_has_moved_by_its_merged_update():
    sizes = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    base, tuned = (
        tiny.llama(family="Qwen3Moe", **sizes),
        tuning(tiny.llama(family="Qwen3Moe", **sizes), tiny.lora()),
    )
    whole = copy.deepcopy(tuned).merge_and_unload()
    before, after = (
        parameters_to_vector(model.model.layers[0].mlp.experts.parameters()) for model in (base, whole)
    )
    moved = lk.audit(base, tuned, OLD, layers="module").moved["model.layers.0.mlp.experts"]
    assert moved == pytest.approx(before.dist(after).item(), rel=1e-3)


def test_an_adapter_that_peft_cannot_merge_is_audited_and_its_merge_is_refused():
    tuned = tuning(llama(), tiny.lora(alora_invocation_tokens=[10, 11], task_type="CAUSAL_LM"))
    expected = tiny.true_drift(llama(), tuned, new_text())
    assert lk.audit(llama(), tuned, new_text()).drift == pytest.approx(expected, rel=1e-3)
    with pytest.raises(lk.LayerkeepError, match="tuning 1 cannot be merged"):
        lk.merge(llama(), [(tuned, OLD), (tuned, OLD)])


class Rounded(torch.nn.Linear):
    """A linear layer with its weight in 8 bits."""

    def forward(self, inputs):
        return inputs @ self.weight.T.float() / 64


def quantised(model):
    layer = model.model.layers[0].mlp.up_proj
    layer.__class__, layer.weight = Rounded, torch.nn.Parameter((64 * layer.weight.data).char(), False)
    return model


def test_quantised_weights_may_lie_under_an_adapter_but_may_not_differ():
    base, other = quantised(llama()), quantised(counted(llama(), steps=2))
    adapted = tuning(quantised(llama()), tiny.lora())
    assert lk.audit(base, adapted, OLD).drift == pytest.approx(tiny.true_drift(base, adapted, OLD), rel=1e-3)
    for call in (
        lambda: lk.merge(base, [(base, OLD), (other, OLD)]),
        lambda: lk.merge(base, [(adapted, OLD), (adapted, OLD)]),
        lambda: lk.audit(base, other, OLD),
        lambda: lk.audit(base, adapted, OLD, eigenvalues=True),
        lambda: lk.repair(base, other, **QUICK),
    ):
        with pytest.raises(lk.LayerkeepError, match=r"up_proj.weight.*without quantisation"):
            call()
