"""A base that is offloaded or in 4 bits gives what the same weights give in plain form."""

import peft
import pytest
import tiny_language_models as tiny
import torch
import transformers
from repair_cases import counted, new_text

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("ignore:.*(offloaded|meta parameter)")

OLD = [{"input_ids": torch.randint(15, 38, (10, 8), generator=torch.Generator().manual_seed(0))}]
QUICK = {"new": new_text(), "old": OLD, "samples": 10, "strength": 0.3, "steps": 2, "report": None}
PLACES = {"model.layers.0": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
PLACES |= dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")

load = transformers.AutoModelForCausalLM.from_pretrained


def offloaded(model, folder):
    model.save_pretrained(folder)
    return load(folder, device_map=PLACES, offload_folder=folder / "offloaded")


def on_disk(model):
    return {name for name, value in model.named_parameters(remove_duplicate=False) if value.is_meta}


def assert_alike(one, other, tolerance=1e-6):
    assert tiny.true_drift(one, other, OLD) < tolerance


def tied():
    return tiny.llama(tie_word_embeddings=True)


def test_an_adapter_on_an_offloaded_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # PEFT writes its own copy of the offloaded weights to a relative path
    plain = counted(tiny.with_lora(tiny.llama(), target_modules=["up_proj"]), steps=3)
    plain.save_pretrained(tmp_path / "adapter")
    base = offloaded(tiny.llama(), tmp_path / "base")
    places = {f"base_model.model.{name}": place for name, place in PLACES.items()}
    options = {"device_map": places, "offload_folder": tmp_path / "again"}
    tuned = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", **options)
    before = on_disk(tuned)

    assert lk.audit(base, tuned, OLD).layers == pytest.approx(
        lk.audit(tiny.llama(), plain, OLD).layers, rel=1e-3
    )
    repaired, expected = lk.repair(base, tuned, **QUICK), lk.repair(tiny.llama(), plain, **QUICK)
    assert_alike(repaired, expected)
    assert on_disk(repaired) == {name for name in before if "lora" not in name and "norm" not in name}
    repaired.save_pretrained(tmp_path / "out")
    assert_alike(peft.PeftModel.from_pretrained(tiny.llama(), tmp_path / "out"), expected)
    merged = lk.merge(base, [(tuned, new_text()), (tiny.llama(), OLD)], report=None)
    assert_alike(merged, lk.merge(tiny.llama(), [(plain, new_text()), (tiny.llama(), OLD)], report=None))
    assert on_disk(tuned) == before
    assert_alike(tuned, plain)


def test_an_adapter_that_was_lost_in_offloading_is_named(tmp_path):
    tuned = tiny.with_lora(offloaded(tiny.llama(), tmp_path))
    with pytest.raises(lk.LayerkeepError, match=r"lora_A.* is empty"):
        lk.audit(tiny.llama(), tuned, OLD)


def test_whole_models_that_are_offloaded(tmp_path):
    plain = counted(tied(), 0.005, 3)
    base, tuned = offloaded(tied(), tmp_path / "base"), offloaded(plain, tmp_path / "tuned")
    tuned(**OLD[0])  # which unties its weights
    assert lk.audit(base, tuned, OLD).moved == pytest.approx(lk.audit(tied(), plain, OLD).moved)
    assert_alike(lk.repair(base, tuned, **QUICK), lk.repair(tied(), plain, **QUICK))
    calls = {
        "repair": lambda base, tuned: lk.repair(base, tuned, **QUICK | {"steps": 0}),
        "merge": lambda base, tuned: lk.merge(base, [(tuned, new_text()), (base, OLD)], report=None),
    }
    for name, call in calls.items():
        result, expected = call(base, tuned), call(tied(), plain)
        assert "model.layers.1.mlp.up_proj.weight" in on_disk(result)
        assert_alike(result, expected)
        result.save_pretrained(tmp_path / name)
        assert_alike(load(tmp_path / name), expected)


def test_an_offloaded_base_in_half_precision_under_a_trained_head(tmp_path):
    options = {"target_modules": ["up_proj"], "layers_to_transform": [0], "modules_to_save": ["model.norm"]}
    bases = offloaded(tiny.llama().bfloat16(), tmp_path), tiny.llama().bfloat16()
    tunings = [counted(tiny.with_lora(base, **options), steps=3) for base in bases]
    assert_alike(*(lk.repair(*pair, **QUICK) for pair in zip(bases, tunings, strict=True)), 1e-3)


@pytest.fixture
def in_4_bits(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.llama(num_hidden_layers=1, hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(
        tmp_path
    )
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def loaded():
        model = load(tmp_path, quantization_config=config, device_map={"": "cpu"})
        for module in model.modules():  # or some processors would repack it for inference
            vars(module).update(dict.fromkeys(vars(module).keys() & {"support_avx512bf16_for_cpu"}, False))
        return model

    return loaded


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_an_adapter_on_a_base_in_4_bits(in_4_bits, options, tmp_path):
    plain = counted(tiny.with_lora(plain_base := in_4_bits().dequantize(), **options), 0.005, 3)
    tuned = tiny.with_lora(base := in_4_bits(), **options).eval()
    peft.set_peft_model_state_dict(tuned, peft.get_peft_model_state_dict(plain))
    pairs = (base, tuned), (plain_base, plain)

    found, expected = (lk.audit(*pair, new_text(), samples=2, eigenvalues=not options) for pair in pairs)
    assert found.layers == pytest.approx(expected.layers, rel=1e-3)
    assert options or found.eigenvalues == pytest.approx(expected.eigenvalues, rel=0.02)
    assert_alike(*(lk.repair(*pair, **QUICK) for pair in pairs), 1e-4)
    merged, expected = (
        lk.merge(one, [(other, new_text()), (other, OLD)], report=None) for one, other in pairs
    )
    assert_alike(merged, expected)
    merged.save_pretrained(tmp_path / "out")
    assert_alike(load(tmp_path / "out"), plain)


def test_whole_models_that_differ_in_4_bits_are_refused(in_4_bits):
    tunings = [tiny.with_lora(in_4_bits(), seed, init_lora_weights=False) for seed in (0, 1)]
    with pytest.warns(UserWarning, match="4-bit"):
        wholes = [tuning.merge_and_unload() for tuning in tunings]
    with pytest.raises(lk.LayerkeepError, match="not the same in tunings 1 and 2"):
        lk.merge(in_4_bits(), [(whole, OLD) for whole in wholes])
