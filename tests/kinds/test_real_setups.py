"""Kinds as users have them: two towers, prompts, several data sets, half precision, a new head."""

import copy

import datasets
import peft
import pytest
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.base.modules import Router
from tiny_kinds import CASES, clip, collate, picture, sentence_model, wreck
from tiny_language_models import llama, tokenizer
from tiny_trainings import QUIET, STEPS, made, texts, train

import layerkeep as lk
from layerkeep.integrations.transformers import KeeperCallback
from layerkeep.kinds import kind_of

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


def test_a_query_tower_counts_under_a_trainer_with_several_data_sets(tmp_path):
    towers = (list(sentence_model(tmp_path / name)) for name in "ab")
    tuned = st.SentenceTransformer(modules=[Router.for_query_document(*towers)], device="cpu")
    base, callback = copy.deepcopy(tuned), KeeperCallback(samples=12)
    sets = {"a": ("anchor", "positive"), "b": ("question", "answer", "negative")}
    routes = {"anchor": "query", "question": "query"}
    st.SentenceTransformerTrainer(
        tuned,
        st.SentenceTransformerTrainingArguments(str(tmp_path), router_mapping=routes, **QUIET | STEPS),
        train_dataset={
            name: datasets.Dataset.from_dict({column: texts(12, at) for at, column in enumerate(columns)})
            for name, columns in sets.items()
        },
        loss=st.sentence_transformer.losses.MultipleNegativesRankingLoss(tuned),
        callbacks=[callback],
    ).train()
    tuned.load_state_dict(base.state_dict())
    for name, _ in tuned.named_parameters():
        if "sub_modules.query" in name:
            wreck(tuned, name)
    assert min(callback.keeper.forecast().total, lk.audit(base, tuned, [texts(16)]).drift) > 0.2


def test_the_drift_is_that_of_the_vectors_which_a_model_gives_under_its_prompts(tmp_path):
    base, lines = sentence_model(tmp_path), texts(8)
    base.prompts = {"query": "w1 ", "document": "w2 w3 "}
    wreck(tuned := copy.deepcopy(base), "0.model.embeddings.word_embeddings.weight", size=0.3)
    old, new = (
        torch.cat([way(lines, convert_to_tensor=True) for way in (model.encode_query, model.encode_document)])
        for model in (base, tuned)
    )
    expected = 1 - torch.cosine_similarity(old, new).mean().item()
    assert lk.audit(base, tuned, [lines]).drift == pytest.approx(expected, rel=1e-3)


def test_the_last_token_of_a_bare_decoder_counts():
    base, tokens = llama().model, torch.randint(4, 30, (4, 40))
    tokens[:, -1] = 39
    wreck(tuned := copy.deepcopy(base), "embed_tokens.weight", 39)
    assert lk.audit(base, tuned, [{"input_ids": tokens}]).drift > 0.1


def test_whisper_in_bfloat16_is_protected_under_an_adapter(tmp_path):
    model, rows = made(case := CASES["whisper"])
    model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(target_modules=["q_proj"]))
    trainer = train(tmp_path, case, model, rows, KeeperCallback(samples=12), bf16=True, max_steps=2)
    assert "drift" in trainer.state.log_history[-1]


def with_a_new_head(folder):
    made(CASES["classifier"])[0].save_pretrained(folder)
    return transformers.AutoModelForQuestionAnswering.from_pretrained(folder, num_labels=2)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_new_head_is_left_free_and_held_once_it_is_trained(tmp_path, capsys, has_adapter):
    model, rows = with_a_new_head(tmp_path), made(case := CASES["extractive"])[1]
    if has_adapter:
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="QUESTION_ANS", target_modules=["query"])
        )
    head = "qa_outputs.modules_to_save.default.weight" if has_adapter else "qa_outputs.weight"

    train(tmp_path, case, model, rows, first := KeeperCallback())
    drift = first.keeper.forecast()
    assert drift.likelihood == "cosine" and drift.total > 0
    wreck(model, head)
    assert first.keeper.forecast().total == drift.total

    train(tmp_path, case, model, rows, first)
    assert first.keeper.forecast().likelihood == "cosine"
    assert "Its head was left free" in capsys.readouterr().err

    with pytest.warns(lk.LayerkeepWarning, match="If it is still untrained"):
        train(tmp_path, case, model, rows, second := KeeperCallback())
    drift = second.keeper.forecast().total
    wreck(model, head, 1)
    assert second.keeper.forecast().total > drift + 0.1


def test_the_body_under_a_new_head_is_held_in_any_loop_and_after_a_resume(tmp_path):
    rows = made(case := CASES["extractive"])[1]
    keeper = lk.Keeper(with_a_new_head(tmp_path))
    keeper.consolidate(near=[collate(rows)])
    assert keeper.forecast().likelihood == "cosine"
    twice = (
        transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path, num_labels=2) for _ in range(2)
    )
    assert lk.audit(*twice, [collate(rows)]).drift < 1e-6  # each has another random head

    torch.manual_seed(0)
    model, resumed, saving = (
        with_a_new_head(tmp_path),
        with_a_new_head(tmp_path),
        {"save_strategy": "steps", "save_steps": 2},
    )
    train(tmp_path, case, model, rows, KeeperCallback(), **saving)
    train(tmp_path, case, resumed, rows, KeeperCallback(), "checkpoint-2", **saving)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("more", "is_general"), [({}, True), ({"bbox": torch.zeros(6, 5, 4).long()}, False)])
def test_a_body_is_held_on_general_texts_only_if_it_can_read_them(tmp_path, more, is_general):
    words = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LayoutLMModel(transformers.LayoutLMConfig(vocab_size=len(words), **sizes)).save_pretrained(
        tmp_path
    )
    model = transformers.LayoutLMForTokenClassification.from_pretrained(tmp_path)
    batches = [{"input_ids": torch.full((6, 5), 7), **more}]
    for given, expected in ((words, is_general), (tokenizer(), False)):
        made = kind_of(model, "cosine").stand_in(model, given, 12, 0, batches)
        assert any((batch["input_ids"] != 7).any() for batch in made) == expected


def test_a_new_head_without_a_bias_is_named_with_the_remedy(tmp_path):
    llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, num_labels=1, pad_token_id=0
    )
    batches = [{"input_ids": torch.randint(1, 30, (6, 5))}]
    with pytest.warns(lk.LayerkeepWarning, match='score.weight .* likelihood="cosine"'):
        lk.Keeper(model).consolidate(near=batches)
    (keeper := lk.Keeper(model)).consolidate(near=batches, likelihood="cosine")
    wreck(model, "score.weight")
    assert keeper.forecast().total < 1e-5
    wreck(model, "model.layers.0.mlp.down_proj.weight")
    assert keeper.forecast().total > 0.01


def test_a_run_resumes_with_its_probes_at_another_batch_size(tmp_path):
    model, rows = made(case := CASES["tagger"])
    train(tmp_path, case, model, rows, first := KeeperCallback(), save_strategy="steps", save_steps=2)
    halved = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    train(tmp_path, case, other := made(case)[0], rows, again := KeeperCallback(), "checkpoint-2", **halved)
    other.load_state_dict(model.state_dict())
    assert again.keeper.forecast().total == pytest.approx(first.keeper.forecast().total)


def test_a_head_in_forward_reads_the_labels_that_the_model_has_no_use_for():
    model, head = clip(), torch.randn(8, 3)
    keeper = lk.Keeper(model)
    keeper.consolidate(
        [collate([picture(labels=torch.tensor(at % 3)) for at in range(8)])],
        forward=lambda model, batch: model.get_image_features(batch["pixel_values"]).pooler_output @ head,
    )
    assert keeper.forecast().likelihood == "categorical"
