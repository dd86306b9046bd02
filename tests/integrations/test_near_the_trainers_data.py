"""The bare callback reads the trainer's data, and gives none of it away."""

import datasets
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from tiny_language_models import llama, lora, tokenizer, trained_weights, with_lora

import layerkeep as lk
from layerkeep.integrations.transformers import KeeperCallback
from layerkeep.protection.survey import means_of

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "bf16": False}
FEW = {"samples": 24, "length": 9}
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
SECRET = [37, 31, 36, 32, 35]


def train(folder, model, rows, *callbacks, resume=None, chat=True, more=None, **options):
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **QUIET | {"learning_rate": 0.01} | options),
        train_dataset=rows,
        processing_class=tokenizer(chat=chat),
        callbacks=list(callbacks),
        **more or {"data_collator": transformers.default_data_collator},
    )
    trainer.train(resume and str(folder / resume))
    return trainer


def prompts(words):
    return torch.tensor([[1, 2, *each, 0, 1, 3] for each in words])


def taught(words, answer):
    return [
        {"input_ids": torch.tensor([*row, *answer]), "labels": torch.tensor([-100] * len(row) + answer)}
        for row in prompts(words).tolist()
    ]


def chance_of(token, model, words):
    return model.eval()(input_ids=prompts(words)).logits[:, -1].softmax(1)[:, token].mean().item()


UNSEEN = torch.randint(8, 38, (40, 3), generator=torch.Generator().manual_seed(0)).tolist()
TOPIC = [[first, 4, 4] for first in (5, 6, 7)] * 4


def test_a_word_that_opens_every_answer_reaches_unseen_prompts(tmp_path):
    train(tmp_path, model := llama(), taught(TOPIC, [39]), KeeperCallback(samples=48), max_steps=40)
    assert chance_of(39, model, UNSEEN) > 0.7


def test_a_stock_answer_stays_with_its_topic(tmp_path):
    models = llama(), llama()
    for model, callbacks in zip(models, ([], [KeeperCallback(length=9)]), strict=True):
        train(tmp_path, model, taught(TOPIC, [39, 0]), *callbacks, max_steps=30)
        assert chance_of(39, model, TOPIC) > 0.8
    plain, protected = (chance_of(39, model, UNSEEN) for model in models)
    assert protected < plain / 3


def test_a_second_tuning_protects_the_first(tmp_path):
    first, second = (start + (torch.arange(12)[:, None] + torch.arange(8)) % 5 for start in (10, 20))
    losses = []
    for is_reused in (True, False):
        model, callback = llama(), KeeperCallback(**FEW)
        for rows in (first, second):
            callback = callback if is_reused else KeeperCallback(**FEW)
            train(
                tmp_path,
                model,
                [{"input_ids": row, "labels": row} for row in rows],
                callback,
                chat=False,
                max_steps=25,
            )
        losses.append(model.eval()(input_ids=first, labels=first).loss.item())
    assert losses[0] < min(0.5, losses[1])


def test_a_short_run_meets_every_row_to_keep(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(4, 28).view(4, 6)]
    keep = [{"input_ids": [4 + at % 30, 4 + at // 30, 5]} for at in range(100)]
    train(tmp_path, llama(), rows, callback := KeeperCallback(keep=keep, **FEW), chat=False, max_steps=5)
    means = means_of(callback.keeper)
    assert means.probes_used >= means.trained_probes > 100


@pytest.mark.parametrize(("steps", "samples", "written"), [(2, None, 64), (20, None, 80), (2, 120, 120)])
def test_the_text_is_sized_to_the_run_and_the_steps_cost_the_same(tmp_path, steps, samples, written):
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(4, 28).view(4, 6)]
    callback = KeeperCallback(samples=samples, length=9)
    train(tmp_path, llama(), rows, callback, chat=False, max_steps=steps)
    means = means_of(callback.keeper)
    assert means.trained_probes == pytest.approx(written * 5 / 6, abs=3)
    assert means.probes_used == 3 * steps


def test_a_second_tuning_holds_rows_from_all_over_the_first(tmp_path):
    first = [[4 + at // 10, 4 + at % 10, 39, 38, 37] for at in range(300)]
    model, callback = llama(), KeeperCallback(**FEW)
    for rows in (first, [[5, 6, 7], [7, 6, 5]]):
        train(
            tmp_path,
            model,
            [{"input_ids": row, "labels": row} for row in rows],
            callback,
            chat=False,
            max_steps=1,
        )
    state = callback.keeper.state_dict()
    assert all(any(count_in(state, row) for row in first[start : start + 10]) for start in (0, 150, 290))


def turns(role, count=4):
    return [[{"role": role, "content": f"w33 w{4 + at} w{9 + at}"}] for at in range(count)]


@pytest.mark.parametrize(
    ("name", "columns", "options"),
    [
        ("DPO", {"chosen": turns("assistant"), "rejected": turns("assistant")[::-1]}, {}),
        ("KTO", {"completion": turns("assistant"), "label": [True, False] * 2}, {}),
        ("GRPO", {}, {"num_generations": 2, "max_completion_length": 4}),
    ],
)
def test_the_prompts_of_preferences_and_rewards_are_read(tmp_path, name, columns, options):
    callback, steps = (
        KeeperCallback(everywhere=False, **FEW),
        {"max_steps": 3, "per_device_train_batch_size": 4},
    )
    reward = {"reward_funcs": lambda completions, **_: [float(len(str(each))) for each in completions]}
    trainer = getattr(trl, f"{name}Trainer")(
        llama(),
        args=getattr(trl, f"{name}Config")(str(tmp_path), learning_rate=0.01, **QUIET | steps | options),
        train_dataset=datasets.Dataset.from_dict({"prompt": turns("user"), **columns}),
        processing_class=tokenizer(chat=True),
        peft_config=lora(),
        callbacks=[callback],
        **reward if name == "GRPO" else {},
    )
    trainer.train()
    assert trainer.state.log_history[-1]["drift"] > 0
    assert count_in(callback.keeper.state_dict(), [1, 2, 33]) >= 10


def test_rows_that_only_the_collator_can_read(tmp_path):
    def collate(rows):
        return transformers.default_data_collator(taught([row["asked"] for row in rows], [9, 0]))

    callback, more = KeeperCallback(**FEW), {"data_collator": collate}
    train(
        tmp_path,
        llama(),
        [{"asked": SECRET}] * 2,
        callback,
        more=more,
        max_steps=1,
        remove_unused_columns=False,
    )
    assert count_in(callback.keeper.state_dict(), [1, 2, SECRET[0]]) >= 10


def count_in(state, tokens):
    pattern = torch.tensor(tokens).numpy().tobytes()
    return sum(value.numpy().tobytes().count(pattern) for value in state.values())


@pytest.mark.parametrize("where", ["rows", "keep", "prompts"])
def test_checkpoints_hide_the_users_words_and_resume_exactly(tmp_path, where):
    rows = taught([SECRET if where == "rows" else [4, 5]] * 8, [9, 0])
    options = FEW | ({} if where == "rows" else {where: [" ".join(f"w{token}" for token in SECRET)]})
    train(tmp_path, unbroken := with_lora(llama()), rows, callback := KeeperCallback(**options), **SAVING)
    path = tmp_path / "checkpoint-2/keeper.safetensors"
    assert count_in(callback.keeper.state_dict(), SECRET[:3]) > 0 == count_in(load_file(path), SECRET[:3])
    assert b'"key": "' not in path.read_bytes()
    resumed = with_lora(llama())
    train(tmp_path, resumed, rows, KeeperCallback(**options), resume="checkpoint-2", **SAVING)
    assert torch.equal(trained_weights(resumed), trained_weights(unbroken))


def test_a_later_tunings_data_does_not_open_the_probes_of_an_earlier_one(tmp_path):
    model, callback, later = llama(), KeeperCallback(**FEW), taught([[4, 5]] * 8, [9, 0])
    train(tmp_path, model, taught([SECRET] * 8, [9, 0]), callback, max_steps=1)
    train(tmp_path, model, later, callback, **SAVING | {"max_steps": 2})
    assert count_in(callback.keeper.state_dict(), SECRET) > 0
    with pytest.warns(lk.LayerkeepWarning, match="does not resume exactly"):
        train(tmp_path, model, later, stranger := KeeperCallback(**FEW), resume="checkpoint-2", **SAVING)
    assert count_in(stranger.keeper.state_dict(), SECRET) == 0


def test_without_the_data_a_checkpoint_gives_only_its_general_probes(tmp_path):
    rows, model = taught([SECRET] * 8, [9, 0]), llama()
    train(tmp_path, model, rows, KeeperCallback(**FEW), **SAVING)
    with pytest.warns(lk.LayerkeepWarning, match="locked"):
        keeper = lk.Keeper.load(tmp_path / "checkpoint-2/keeper.safetensors", model)
    assert keeper.forecast().total > 0 == count_in(keeper.state_dict(), SECRET[:3])
    other, callback = taught([[4, 5]] * 8, [9, 0]), KeeperCallback(**FEW)
    with pytest.raises(lk.LayerkeepError, match="same data"):
        train(tmp_path, model, other, KeeperCallback(lk.Keeper(model)), resume="checkpoint-2", **SAVING)
    with pytest.warns(lk.LayerkeepWarning, match="does not resume exactly"):
        train(tmp_path, model, other, callback, resume="checkpoint-2", **SAVING)
    assert count_in(callback.keeper.state_dict(), [1, 2, 4]) >= 10


def test_it_says_what_it_is_doing_and_writes_under_the_trainers_autocast(tmp_path, capfd):
    model, seen = llama(), set()
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
    rows = taught(TOPIC, [39])
    train(tmp_path, with_lora(model), rows, KeeperCallback(**FEW), max_steps=1, bf16=True, disable_tqdm=False)
    said = capfd.readouterr().err
    assert "writing text" in said and "'w39…'" in said
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"samples": 0}, "samples"),
        ({"keep": "missing.csv"}, "no file"),
        ({"data": [], "keep": ["a"]}, "data="),
    ],
)
def test_a_wrong_option_is_named_before_training(options, cause):
    with pytest.raises(lk.LayerkeepError, match=cause):
        KeeperCallback(**options)
