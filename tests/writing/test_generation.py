import pytest
import torch
import transformers
from tiny_language_models import llama, tokenizer, with_lora, written_by

import layerkeep as lk


def rows_of(batches):
    """Each passage's tokens and labels, without padding, in an order that owes nothing to batching."""
    return sorted(
        (tokens[mask > 0].tolist(), labels[mask > 0].tolist())
        for batch in batches
        for tokens, mask, labels in zip(*batch.values(), strict=True)
    )


def test_the_seed_alone_decides_the_text_and_every_pass_replays_it():
    model, state = llama().train(), torch.get_rng_state()
    text = written_by(model)
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)
    first = rows_of(text)
    next(iter(text))["input_ids"].zero_()
    assert first == rows_of(text) == rows_of(written_by(model, batch_size=5))
    assert first == rows_of(written_by(with_lora(model)))
    assert first != rows_of(written_by(llama(), seed=1))
    assert [len(tokens) for tokens, _ in first] == [8] * 48


def test_tokens_follow_the_models_distribution_whatever_its_generation_config():
    model = llama()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0, suppress_tokens=[5])
    text = lk.self_generated(model, tokenizer(), prompts=["w7 w8"], samples=3000, length=2, batch_size=3000)
    drawn = torch.cat([batch["input_ids"][:, 2] for batch in text])
    expected = model(input_ids=torch.tensor([[7, 8]])).logits[0, -1].softmax(0)
    assert (drawn.bincount(minlength=40) / 3000 - expected).abs().max() < 0.025
    assert model.generation_config.top_k == 1


def test_prompts_of_unlike_length_are_continued_as_if_alone_and_not_scored():
    prompts = ["w5", "w6 w7 w8 w9"]
    together = rows_of(written_by(llama(), 6, prompts=prompts))
    assert together == rows_of(written_by(llama(), 6, prompts=prompts, batch_size=1))
    for (tokens, labels), prompt in zip(together, [[5]] * 3 + [[6, 7, 8, 9]] * 3, strict=True):
        assert tokens[: len(prompt)] == prompt
        assert labels == [-100] * len(prompt) + tokens[len(prompt) :]


@pytest.mark.parametrize("options", [{}, {"prompts": ["w5", "w6 w7 w8"], "texts": ["w9 " * 40]}])
def test_passages_end_with_a_short_context(options):
    config = transformers.GPT2Config(
        vocab_size=40, n_positions=16, n_embd=8, n_layer=1, n_head=1, eos_token_id=0
    )
    text = lk.self_generated(
        transformers.GPT2LMHeadModel(config), tokenizer(chat=True), samples=12, **options
    )
    assert max(len(tokens) for tokens, _ in rows_of(text)) == 16


def test_a_chat_model_writes_both_turns_inside_its_template():
    rows = rows_of(lk.self_generated(llama(), tokenizer(chat=True), samples=40, length=9, chat=True))
    for tokens, labels in rows:
        marks = "".join("t" if label == -100 else "w" for label in labels)
        asked = marks.index("ttt", 2) - 2
        assert tokens[:2] == [1, 2]
        assert tokens[2 + asked : 5 + asked] == [0, 1, 3]
        assert asked <= 3
        assert set(marks[5 + asked :]) == {"w"}
        assert 0 not in tokens[5 + asked : -1]
        assert tokens[-1] == 0 or marks.count("w") == 9


def test_a_chat_model_also_writes_plain_text_and_answers_prompts():
    words = tokenizer(chat=True)
    mixed = rows_of(lk.self_generated(llama(), words, samples=20, length=6))
    assert sum(labels[:2] == [-100, -100] for _, labels in mixed) == 10
    prompts = ["w5", [{"role": "user", "content": "w6"}]]
    answered = rows_of(lk.self_generated(llama(), words, prompts=prompts, samples=2, length=4))
    assert [tokens[:6] for tokens, _ in answered] == [[1, 2, 5, 0, 1, 3], [1, 2, 6, 0, 1, 3]]


def test_own_texts_are_mixed_in_and_shape_the_importance_but_are_not_stored():
    model, secret = with_lora(llama()), [39, 38, 37, 36, 35, 34, 33, 32]
    text = written_by(model, texts=[" ".join(f"w{token}" for token in secret * 2)])
    assert rows_of(text).count((secret, secret)) == 2
    keeper, without = lk.Keeper(model), lk.Keeper(model)
    keeper.consolidate(text)
    without.consolidate(written_by(model))
    state, other = keeper.state_dict(), without.state_dict()
    assert not any(secret in value.tolist() for value in state.values() if value.ndim == 2)
    assert not any(torch.equal(state[key], other[key]) for key in state if "outputs.values" in key)


def test_a_model_that_is_partly_on_disk_writes_the_same_text(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    places = {"model.embed_tokens": "disk", "model.layers.0": "disk", "model.layers.1": "cpu"}
    places |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    assert rows_of(written_by(model, 6)) == rows_of(written_by(llama(), 6))


def test_it_is_data_for_a_profile_too():
    model = llama()
    assert max(lk.profile(model, written_by(model, 8)).eigenvalues.values()) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": torch.nn.Linear(2, 2)}, "causal language model"),
        ({"model": "gpt2"}, "causal language model"),
        ({"tokenizer": None}, "AutoTokenizer"),
        ({"tokenizer": tokenizer(90), "prompts": ["w80"]}, "model's own tokenizer"),
        ({"samples": 0}, "samples"),
        ({"prompts": ["w5 " * 64]}, "Shorten the longest prompt"),
        ({"prompts": []}, "at least one"),
        ({"prompts": [3]}, "not a text"),
        ({"texts": [3]}, "Give strings"),
        ({"chat": True}, "chat template"),
    ],
)
def test_a_wrong_argument_is_named(arguments, cause):
    with pytest.raises(lk.LayerkeepError, match=cause):
        lk.self_generated(**{"model": llama(), "tokenizer": tokenizer(), "length": 4} | arguments)
