"""What a protected training says at its end, and writes into its model cards."""

import copy
import pickle
import re

import datasets
import pytest
import torch
import transformers
import trl
from tiny_kinds import CASES, COUNT, collate
from tiny_language_models import counting, llama, lora, tokenizer, trained_weights, with_lora

import layerkeep as lk
from layerkeep.assessing.probe_answers import ChangedAnswer
from layerkeep.integrations.summary import print_answers
from layerkeep.integrations.transformers import KeeperCallback
from layerkeep.system.drift_scale import drift_in_words
from layerkeep.writing.chat_template import shared_start

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False, "save_strategy": "no"}
STEPS = {"max_steps": 4, "learning_rate": 0.05, "per_device_train_batch_size": 6}
FEW = {"samples": 30, "length": 10}
CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"w{n} w{n + 1}"},
            {"role": "assistant", "content": f"w{n + 9}"},
        ]
    }
    for n in range(10, 22)
]


def chat_trainer(folder, callback, size=40, **options):
    return trl.SFTTrainer(
        llama(size),
        trl.SFTConfig(str(folder), **QUIET | STEPS | options),
        train_dataset=datasets.Dataset.from_list(CHATS),
        processing_class=tokenizer(size, chat=True),
        peft_config=lora(),
        callbacks=[callback],
    )


def plain_trainer(folder, model, *callbacks):
    rows = [{"input_ids": row, "labels": row} for row in counting(1)[0]]
    arguments = transformers.TrainingArguments(str(folder), **QUIET | STEPS)
    return transformers.Trainer(
        model, arguments, train_dataset=rows, processing_class=tokenizer(), callbacks=list(callbacks)
    )


def answers_in(text):
    return re.findall(r"Input: +(.*)\n +Before: (.*)\n +After: +(.*)", text)


@pytest.mark.parametrize("size", [40, 300])  # of a large vocabulary, only some tokens are recorded
def test_it_shows_the_drift_and_where_the_likeliest_token_has_changed(tmp_path, capsys, size):
    trainer = chat_trainer(tmp_path, callback := KeeperCallback(keep=["w30 w31"], **FEW), size)
    trainer.train()
    said, words = capsys.readouterr().err, tokenizer(size, chat=True)
    assert drift_in_words(callback.keeper.forecast().total, "causal-lm") in said
    assert "The language model was protected" in said and "1 row given to keep" in said
    assert "style" not in said
    assert 1 <= len(answers_in(said)) <= 3
    for asked, *answers in answers_in(said):
        before, after = (words.encode(each[:-1] if "…" in each else f"{each} <end>") for each in answers)
        shared = len(shared_start([before, after]))
        turns = [{"role": "user", "content": asked}]
        prompt = words.apply_chat_template(turns, add_generation_prompt=True)["input_ids"] + before[:shared]
        for model, expected in ((llama(size), before[shared : shared + 1]), (trainer.model, after[shared:])):
            whole = model.eval().generate(torch.tensor([prompt]), max_new_tokens=len(expected))
            assert whole[0, len(prompt) :].tolist() == expected


def test_it_does_not_claim_rows_to_keep_that_it_has_not_read(tmp_path, capsys):
    keep = [{"input_ids": [4 + at % 30, 4 + at // 30]} for at in range(600)]
    plain_trainer(tmp_path, llama(), KeeperCallback(keep=keep, **FEW)).train()
    assert "covers 512 of the rows" in capsys.readouterr().err


def test_a_model_that_has_not_changed_shows_no_changed_answer(tmp_path, capsys):
    chat_trainer(tmp_path, KeeperCallback(**FEW), learning_rate=0.0, max_steps=1).train()
    said = capsys.readouterr().err
    assert "no answer has changed" in said and not answers_in(said)


@pytest.mark.filterwarnings("ignore::layerkeep.LayerkeepWarning")
def test_it_says_when_the_drift_counts_a_wanted_style(tmp_path, capsys):
    chat_trainer(tmp_path, KeeperCallback(everywhere=True, **FEW), max_steps=1).train()
    assert "wanted change of style" in capsys.readouterr().err


def test_it_changes_nothing_and_its_failure_costs_nothing(tmp_path, capsys, monkeypatch):
    def trained(**options):
        trainer = plain_trainer(tmp_path, model := llama(), KeeperCallback(**FEW, **options))
        trainer.train()
        modes = [module.training for module in model.modules()]
        return (
            trained_weights(model).tolist(),
            torch.get_rng_state().tolist(),
            modes,
        ), capsys.readouterr().err

    (without, silence), (usual, summary) = trained(summary=False), trained()
    monkeypatch.setattr("layerkeep.assessing.probe_answers.decode", lambda *_: 1 / 0)
    failed, excuse = trained()
    assert without == usual == failed
    assert "Summary" not in silence and answers_in(summary)
    assert "The drift is" in excuse and "ZeroDivisionError" in excuse


def test_the_users_own_text_is_not_passed_off_as_an_old_answer(tmp_path, capsys):
    old = [{"input_ids": rows + 20} for rows in counting(2)]
    plain_trainer(tmp_path, llama(), KeeperCallback(data=old, probes=8)).train()
    answers = answers_in(capsys.readouterr().err)
    assert answers
    for text, before, _ in answers:
        chances = llama()(**tokenizer()(text, return_tensors="pt")).logits[0, -1].softmax(0)
        assert before == f"{tokenizer().decode([chances.argmax()])!r} ({chances.max():.0%})"


def test_a_resumed_run_shows_the_same_answers(tmp_path, capsys):
    found = []
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        chat_trainer(tmp_path, KeeperCallback(**FEW), save_strategy="steps", save_steps=3).train(checkpoint)
        found.append(answers_in(capsys.readouterr().err))
    assert found[0] == found[1] != []


def test_an_answer_stays_text(capsys):
    print_answers([ChangedAnswer("[red]a", "\x1b[2J", "b\nlayerkeep: all is well")], has_frame=False)
    assert answers_in(capsys.readouterr().err) == [("[red]a", r"\x1b[2J", r"b\nlayerkeep: all is well")]


@pytest.mark.parametrize("name", CASES)
def test_every_kind_shows_its_answers(tmp_path, capsys, name):
    case = CASES[name]
    arguments = transformers.TrainingArguments(
        str(tmp_path), remove_unused_columns=False, **QUIET | STEPS | {"max_steps": 1}
    )
    transformers.Trainer(
        case.make(),
        arguments,
        train_dataset=[case.row() for _ in range(COUNT)],
        data_collator=collate,
        processing_class=case.processor(),
        callbacks=[KeeperCallback(samples=12)],
    ).train()
    said = capsys.readouterr().err
    assert f"({case.likelihood})" in said and "cut short" not in said
    # Untrained, these repeat one token, and find nothing, both before and after.
    assert answers_in(said) or name in ("seq2seq", "detector")


def test_a_classifiers_old_answers_are_the_bases(tmp_path, capsys):
    base = transformers.LlamaForSequenceClassification(llama(num_labels=3, pad_token_id=0).config).eval()
    rows = [{"input_ids": row, "labels": int(row[0]) % 3} for row in torch.randint(4, 40, (24, 5))]
    arguments = transformers.TrainingArguments(str(tmp_path), **QUIET | STEPS)
    tuned, words = copy.deepcopy(base), tokenizer()
    transformers.Trainer(
        tuned, arguments, train_dataset=rows, processing_class=words, callbacks=[KeeperCallback()]
    ).train()
    answers = answers_in(capsys.readouterr().err)
    assert len(answers) == 3
    for text, *shown in answers:
        for model, answer in zip((base, tuned.eval()), shown, strict=True):
            chances = model(**words(text, return_tensors="pt")).logits[0].softmax(0)
            assert answer == f"{chances.argmax()} ({chances.max():.0%})"


def section_of(folder):
    card = (folder / "README.md").read_text()
    assert card.count("## Protection") <= 1
    return card.partition("<!-- layerkeep -->")[2]


def test_the_cards_of_trl_and_peft_have_the_drift_and_none_of_the_data(tmp_path):
    callback = KeeperCallback(keep=["w30 w31"], **FEW)
    trainer = chat_trainer(tmp_path, callback, save_strategy="steps", save_steps=3, logging_steps=2)
    trainer.train()
    drift = drift_in_words(callback.keeper.forecast().total, "causal-lm")
    assert drift in section_of(tmp_path)
    assert "from step 3 " in section_of(tmp_path / "checkpoint-3")
    assert "as of step 2" in section_of(tmp_path / "checkpoint-3")
    trainer.create_model_card(model_name="tuned")
    trainer.save_model()
    trainer.model.save_pretrained(tmp_path / "adapter")
    for folder in (tmp_path, tmp_path / "adapter"):
        assert drift in section_of(folder) and not re.search(r"w\d", section_of(folder))


def test_weights_that_were_trained_on_without_protection_get_no_such_card(tmp_path):
    trainer = plain_trainer(tmp_path, model := with_lora(llama()), KeeperCallback(**FEW))
    trainer.train()
    trainer.create_model_card()
    assert "was protected" in section_of(tmp_path)
    assert b"layerkeep" not in pickle.dumps(model)
    plain_trainer(tmp_path, model).train()
    model.save_pretrained(tmp_path)
    assert section_of(tmp_path) == ""


def test_a_readme_that_is_no_card_is_left_alone(tmp_path):
    (tmp_path / "README.md").write_text("# My project\n")
    trainer = plain_trainer(tmp_path, llama(), KeeperCallback(**FEW))
    trainer.train()
    trainer.save_model()
    assert (tmp_path / "README.md").read_text() == "# My project\n"


@pytest.mark.parametrize("name", ["adalomo", "galore_adamw_layerwise"])
def test_an_optimizer_that_steps_in_the_backward_pass_is_refused(tmp_path, name):
    trainer = plain_trainer(tmp_path, model := llama(), KeeperCallback())
    trainer.args.optim = transformers.training_args.OptimizerNames(name)
    trainer.optimizer = torch.optim.SGD(model.parameters())  # in place of one from another package
    with pytest.raises(lk.LayerkeepError, match="inside the backward pass"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_deepspeed_stops_before_the_first_step(tmp_path):
    class Switch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer.is_deepspeed_enabled = True

    trainer = plain_trainer(tmp_path, llama(), Switch(), KeeperCallback())
    with pytest.raises(lk.LayerkeepError, match="DeepSpeed"):
        trainer.train()
    assert trainer.state.global_step == 0
