"""`audit`, `repair` and `merge` hold one base, and take one that is offloaded or in 4 bits."""

import json
from pathlib import Path

import peft
import pytest
import tiny_language_models as tiny
import torch
import transformers
import weights_alive
from accelerate.utils.offload import OffloadedWeightsLoader
from repair_cases import counted
from weights_alive import counting_copies

load = transformers.AutoModelForCausalLM.from_pretrained

TOKENS = [{"input_ids": tiny.counting(1)[0]}]
AUDIT = ("--old", "old.txt", "--no-checks")
REPAIR = ("--new", "new.txt", "--old", "old.txt", "--steps", 2, "--strength", 0.3)


@pytest.fixture(autouse=True)
def _inputs(layerkeep, monkeypatch):
    monkeypatch.setattr("layerkeep.calling.batch_store.MEMORY_BYTES", 0)
    rows = (" ".join(f"w{token}" for token in row) for row in TOKENS[0]["input_ids"].tolist())
    Path("new.txt").write_text("\n".join(rows))
    Path("old.txt").write_text("w20 w31 w8 w9 w25\n" * 5)


def save(make, adapters="", wholes="", **options):
    make().save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    for seed, name in enumerate(adapters):
        counted(tiny.with_lora(make(), seed, **options), 0.005, 2).save_pretrained(name)
    for steps, name in enumerate(wholes, 1):
        counted(make(), 0.005, steps).save_pretrained(name)


def merge_of(names):
    return "merge", "base", *names, "--data", *["new.txt", "old.txt", "new.txt"][: len(names)]


def test_the_commands_hold_one_base(document, monkeypatch):
    monkeypatch.setattr("layerkeep.assessing.audit_files._MOST_WIDENED_WEIGHTS", 0)  # as for a large model
    save(weights_alive.llama, "abc", target_modules=["down_proj"], modules_to_save=["lm_head"])
    for command in (
        ("audit", "base", "a", *AUDIT),
        ("repair", "base", "a", *REPAIR, "--out", "repaired"),
        (*merge_of("abc"), "--out", "merged"),
    ):
        stored = Path("base/model.safetensors").read_bytes()
        with counting_copies() as counts:
            document(*command)
        assert max(counts) == 1 and Path("base/model.safetensors").read_bytes() == stored


def test_a_merge_holds_one_whole_tuning_at_a_time(document, monkeypatch):
    save(weights_alive.llama, wholes="ab")
    with counting_copies() as counts:
        document(*merge_of("ab"), "--out", "from-files")
    assert max(counts) == 1
    monkeypatch.setattr("layerkeep.models.checkpoints.leave_in_files", lambda *_: None)
    document(*merge_of("ab"), "--out", "from-memory")
    torch.testing.assert_close(load("from-files").state_dict(), load("from-memory").state_dict())


def test_weights_that_loading_rearranges_and_changed_settings_are_merged_from_files(document):
    sizes = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    save(lambda: tiny.llama(family="Qwen3Moe", **sizes), wholes="ab")
    config = Path("b/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.01}))
    document(*merge_of("ab"), "--out", "out")
    one, other, merged = (load(name).model.layers[0].mlp.experts.down_proj for name in ("a", "b", "out"))
    torch.testing.assert_close(merged, (one + other) / 2)
    assert load("out").config.rms_norm_eps == 0.01


@pytest.mark.parametrize("options", [{"bias": "all"}, {"init_lora_weights": "olora"}])
def test_what_an_adapter_changes_under_itself_stays_out_of_the_base(document, options):
    save(lambda: tiny.llama(attention_bias=True), "a", **options)
    tokens = [{"input_ids": torch.tensor([[20, 31, 8, 9, 25, 0]])}]
    expected = tiny.true_drift(load("base"), peft.PeftModel.from_pretrained(load("base"), "a"), tokens)
    assert document("audit", "base", "a", *AUDIT)["drift"] == pytest.approx(expected, rel=1e-2)


@pytest.mark.filterwarnings("ignore:.*offloaded")
def test_an_offloaded_base_gives_the_same_files(document, monkeypatch):
    save(tiny.llama, "ab", target_modules=["up_proj"], use_dora=True, modules_to_save=["lm_head"])
    read, original = [], OffloadedWeightsLoader.__getitem__
    monkeypatch.setattr(
        OffloadedWeightsLoader, "__getitem__", lambda loader, key: read.append(key) or original(loader, key)
    )
    for name, options in (("plain", ()), ("offloaded", ("--max-memory", "cpu=18KB"))):
        assert not read
        document("repair", "base", "a", *REPAIR, "--out", f"{name}-adapter", *options)
        document(*merge_of("ab"), "--out", name, *options)
    assert "model.layers.1.mlp.up_proj.weight" in read
    torch.testing.assert_close(load("offloaded").state_dict(), load("plain").state_dict())
    torch.testing.assert_close(
        *(peft.load_peft_weights(f"{name}-adapter") for name in ("offloaded", "plain"))
    )


def test_a_base_in_4_bits(document):
    pytest.importorskip("bitsandbytes")
    save(lambda: tiny.llama(num_hidden_layers=1, hidden_size=64, intermediate_size=64, head_dim=32), "a")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load("base", quantization_config=config, device_map={"": "cpu"}).save_pretrained("packed")
    tiny.tokenizer().save_pretrained("packed")
    drift = document("audit", "packed", "a", *AUDIT)["drift"]
    repaired = document("repair", "base", "a", *REPAIR, "--out", "repaired", "--load-in-4bit")
    assert repaired["drift"] < repaired["drift_before"] == pytest.approx(drift, rel=0.01)
    document(*merge_of("aa"), "--out", "out", "--load-in-4bit")
    expected = peft.PeftModel.from_pretrained(load("packed").dequantize(), "a")
    assert tiny.true_drift(expected, load("out"), TOKENS) < 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--device-map", "all"), "Unknown --device-map"), (("--max-memory", "10"), "Cannot read --max-memory")],
)
def test_a_wrong_placement_is_named(layerkeep, options, message):
    assert message in layerkeep("repair", "base", "a", *REPAIR, "--out", "out", *options).err
