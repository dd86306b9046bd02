import pytest
import torch
import torch.distributed as dist
from tiny_language_models import llama, tokenizer, with_lora
from torch.distributed.fsdp import fully_shard

import layerkeep as lk
from layerkeep.writing import sampler


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERKEEP_CACHE", str(tmp_path))
    return tmp_path / "passages"


@pytest.fixture
def write(monkeypatch):
    """Gives the text, and how many passages the model wrote for it."""
    counts, decode = [], sampler.decode
    monkeypatch.setattr(
        sampler, "decode", lambda model, rows, *more: (counts.append(len(rows)), decode(model, rows, *more))
    )

    def write(model, words=None, **options):
        counts.clear()
        text = lk.self_generated(
            model, words or tokenizer(chat=True), **{"samples": 8, "length": 6} | options
        )
        return [[value.tolist() for value in batch.values()] for batch in text], sum(counts)

    return write


def test_a_second_run_gets_the_same_text_and_writes_only_what_is_near_its_data(write):
    text, count = write(llama(), near=["w5 w6"])
    assert count == 8
    assert write(llama(), near=["w5 w6"]) == (text, 4)
    assert write(llama(), near=["w7 w8"])[1] == 4


def test_a_new_adapter_finds_the_text_whatever_its_random_factors(write):
    text, _ = write(with_lora(llama(), seed=1))
    assert write(with_lora(llama(), seed=2)) == (text, 0)


def test_a_sharded_model_is_not_gathered_for_a_key(write, folder):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert write(fully_shard(llama(), mesh=dist.init_device_mesh("cpu", (1,))))[1] == 8
    finally:
        dist.destroy_process_group()
    assert not folder.exists()


def test_nothing_that_follows_from_the_users_words_is_kept(write, folder):
    write(llama(), near=["w5 w6"], keep=["w7"], prompts=["w8"])
    assert not folder.exists()


@pytest.mark.parametrize("change", ["element", "signs", "rows", "scale", "template", "seed", "length"])
def test_any_change_misses(write, change):
    def made():
        return with_lora(llama(600, tie_word_embeddings=False), init_lora_weights=False)

    write(made())
    model, words = made(), tokenizer(chat=True)
    embeddings = model.get_input_embeddings().weight.data  # these rows do not bear on the first outputs
    if change == "element":
        embeddings[30, 3] = embeddings[30, 3].nextafter(torch.tensor(9.0))
    elif change == "signs":
        embeddings[2:].neg_()
    elif change == "rows":
        embeddings[[20, 21]] = embeddings[[21, 20]]
    elif change == "scale":
        model.get_base_model().model.layers[0].mlp.up_proj.scale_layer(2)
    elif change == "template":
        words.chat_template = words.chat_template.replace("assistant", "assistant w9")
    options = {"seed": {"seed": 1}, "length": {"length": 7}}.get(change, {})
    assert write(model, words, **options)[1] == (4 if change == "template" else 8)


def test_a_damaged_or_unwritable_cache_changes_nothing(write, folder, monkeypatch):
    first = write(llama())
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:9])
    assert write(llama()) == first
    monkeypatch.setenv("LAYERKEEP_CACHE", str(path))
    assert write(llama()) == first


def test_the_cache_stays_within_its_size(write, folder, monkeypatch):
    monkeypatch.setattr("layerkeep.writing.draw_cache.MOST_BYTES", 300)
    for seed in range(4):
        write(llama(), seed=seed)
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 300
    assert write(llama(), seed=3)[1] == 0
