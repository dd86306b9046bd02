"""An adapter's base is in memory once, however many tunings there are."""

import copy

import peft
import pytest
import tiny_language_models as tiny
import torch
import weights_alive
from repair_cases import counted, new_text, snapshot
from weights_alive import copies_alive, counting_copies

import layerkeep as lk
from layerkeep.adapters.merging import as_whole

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|Adapter name)")

OLD = [{"input_ids": torch.randint(15, 38, (10, 8), generator=torch.Generator().manual_seed(0))}]
QUICK = {"new": new_text(), "old": OLD, "samples": 10, "strength": 0.3, "report": None}


@pytest.fixture(autouse=True)
def _nothing_waits_in_memory(monkeypatch):
    monkeypatch.setattr("layerkeep.calling.batch_store.MEMORY_BYTES", 0)


def with_adapters(base, names="abc", **options):
    model = tiny.with_lora(base, init_lora_weights=False, **options)
    for name in names:
        model.add_adapter(name, tiny.lora(init_lora_weights=False, **options))
    return model.eval()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_an_audit_holds_one_base(options):
    with counting_copies() as counts:
        tuned = tiny.with_lora(base := weights_alive.llama(), init_lora_weights=False, **options)
        assert lk.audit(base, tuned, OLD).drift > 0
    assert max(counts) == 1


def test_a_repair_does_not_widen_the_base_for_a_trained_head():
    with counting_copies() as counts:
        tuned = counted(tiny.with_lora(base := weights_alive.llama(), modules_to_save=["lm_head"]), steps=3)
        repaired = lk.repair(base, tuned, steps=2, in_place=True, **QUICK)
    assert max(counts) == copies_alive() == 1
    head = repaired.get_base_model().lm_head.modules_to_save.default.weight
    assert head.dtype == torch.bfloat16 and not head.equal(base.lm_head.modules_to_save.default.weight)


def test_only_a_repair_in_place_shares_the_base():
    tuned = counted(tiny.with_lora(base := tiny.llama()), steps=3)
    before = snapshot(tuned)
    own, shared = (lk.repair(base, tuned, steps=0, in_place=each, **QUICK) for each in (False, True))
    torch.testing.assert_close(own.state_dict(), shared.state_dict(), atol=0, rtol=0)
    own.merge_and_unload()
    assert snapshot(tuned) == before


def test_a_merge_in_place_holds_one_model():
    with counting_copies() as counts:
        model = with_adapters(weights_alive.llama(), "abcd", target_modules=["down_proj"])
        merged = lk.merge(model, [(name, OLD) for name in "abcd"], in_place=True, report=None)
    assert max(counts) == copies_alive() == 1
    assert all(type(value) is torch.nn.Parameter for value in merged.parameters())


@pytest.mark.parametrize(
    ("targets", "in_place"),
    [(["v_proj"], False), (["v_proj"], True), (["embed_tokens", "lm_head"], True), (["lm_head"], True)],
)
def test_named_adapters_merge_as_their_whole_models_do(targets, in_place, tmp_path):
    def tied():
        return tiny.llama(num_hidden_layers=1, tie_word_embeddings=True)

    def whole(name):
        own = copy.deepcopy(model)
        head = own.get_base_model().lm_head
        if head is not (layer := getattr(head, "base_layer", head)):
            layer.weight = torch.nn.Parameter(layer.weight.clone())
        return own.merge_and_unload(adapter_names=[name])

    model, data = with_adapters(tied(), "ab", target_modules=targets), {"a": OLD, "b": new_text()}
    expected = lk.merge(tied(), [(whole(name), own) for name, own in data.items()], report=None)
    before = snapshot(model)
    merged = lk.merge(model, data.items(), in_place=in_place, report=None)
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    assert (snapshot(model) != before) == (in_place and "v_proj" in targets)
    merged.save_pretrained(tmp_path)
    torch.testing.assert_close(type(merged).from_pretrained(tmp_path).state_dict(), expected.state_dict())


def test_an_unknown_adapter_is_named():
    with pytest.raises(lk.LayerkeepError, match=r"Unknown adapter 'x'.*default, a"):
        lk.merge(with_adapters(tiny.llama(), "a"), [("a", OLD), ("x", OLD)])
    with pytest.raises(lk.LayerkeepError, match="tuning 1 is a str"):
        lk.merge(tiny.llama(), [("a", OLD), ("b", OLD)])


def test_names_need_the_peft_model_with_nothing_merged():
    model, pairs = with_adapters(base := tiny.llama(), "a"), [("default", OLD), ("a", OLD)]
    with pytest.raises(lk.LayerkeepError, match="give the PeftModel as the base"):
        lk.merge(base, pairs)
    model.merge_adapter()
    before = snapshot(model)
    with pytest.raises(lk.LayerkeepError, match="unmerge_adapter"):
        lk.merge(model, pairs)
    assert snapshot(model) == before


def test_a_base_that_a_merge_wrote_over_is_refused():
    model = with_adapters(base := tiny.llama(), "a", modules_to_save=["lm_head"])
    merged = lk.merge(model, [("default", OLD), ("a", OLD)], in_place=True, report=None)
    for spent in (base, model):
        with pytest.raises(lk.LayerkeepError, match="wrote over the weights of base"):
            lk.audit(spent, merged, OLD)
    assert lk.audit(tiny.llama(), merged, OLD).drift > 0


def test_a_base_that_took_in_a_repaired_adapter_is_refused():
    tuned = counted(tiny.with_lora(base := tiny.llama()), steps=3)
    whole = lk.repair(base, tuned, steps=0, in_place=True, **QUICK).merge_and_unload()
    with pytest.raises(lk.LayerkeepError, match="share all their weights"):
        lk.audit(base, whole, OLD)


def test_an_adapter_inside_the_saved_module_of_another_is_merged():
    model = tiny.with_lora(tiny.llama(), target_modules=["up_proj"], init_lora_weights=False)
    model.add_adapter("a", tiny.lora(target_modules=["v_proj"], modules_to_save=["mlp"]))
    merged = lk.merge(model, [("default", OLD), ("a", OLD)], report=None)
    assert merged.state_dict().keys() == tiny.llama().state_dict().keys()


def test_an_adapter_that_merges_by_swapping_layers_acts_at_every_use():
    model = peft.get_peft_model(tiny.llama(), peft.LNTuningConfig(target_modules=["v_proj"]))
    whole = as_whole("the model", counted(model, steps=1).eval())
    for _ in range(2):
        torch.testing.assert_close(whole(**OLD[0]).logits, model(**OLD[0]).logits)


@pytest.mark.skipif(not hasattr(peft.LoraModel, "_add_targets_to_tie"), reason="PEFT cannot tie factors")
def test_tied_factors_are_audited_and_not_repaired_apart():
    base, inner = (tiny.llama(tie_word_embeddings=True) for _ in range(2))
    tuned = counted(tiny.with_lora(inner, target_modules=["embed_tokens"], ensure_weight_tying=True), steps=2)
    assert lk.audit(base, tuned, OLD).drift == pytest.approx(tiny.true_drift(base, tuned, OLD), rel=1e-2)
    with pytest.raises(lk.LayerkeepError, match="factors are tied"):
        lk.repair(base, tuned, **QUICK)
