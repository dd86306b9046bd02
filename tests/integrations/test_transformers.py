import shutil

import pytest
import torch
import trainer_cases as cases
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from trainer_cases import PROTECTIONS, after_old_task, weights
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import layerkeep as lk
from layerkeep.integrations.transformers import KeeperCallback

# After 19 steps, and after 13, a Kronecker update is still due.
STEPS, SAVED_STEP = 19, 13


def rows(seed, samples, dtype=torch.float64):
    return [{"inputs": x, "labels": y} for x, y in zip(*cases.task(seed, samples, dtype), strict=True)]


def make_trainer(model, keeper, folder, data=None, callbacks=(), eval_dataset=None, **changes):
    arguments = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 8,
        "learning_rate": 3e-3,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch",
        "max_grad_norm": 0.5,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return Trainer(
        model,
        TrainingArguments(str(folder), **arguments | changes),
        train_dataset=data or rows(2, 8 * STEPS),
        eval_dataset=eval_dataset,
        callbacks=[*([KeeperCallback(keeper)] if keeper else []), *callbacks],
    )


class Crash(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise KeyboardInterrupt


SAVING = {"save_strategy": "steps", "save_steps": SAVED_STEP}


@pytest.mark.parametrize("protection", PROTECTIONS)
@pytest.mark.parametrize("accumulation", [1, 4])
def test_equals_a_plain_loop_whatever_the_accumulation(protection, accumulation, tmp_path):
    expected, _ = cases.by_plain_loop(protection, cases.batches(2, STEPS), clip=0.5)
    model, keeper = after_old_task(protection)
    make_trainer(
        model,
        keeper,
        tmp_path,
        per_device_train_batch_size=8 // accumulation,
        gradient_accumulation_steps=accumulation,
    ).train()
    torch.testing.assert_close(weights(model), weights(expected))
    keeper.attach(cases.adam(model))  # refused if the callback had stayed attached


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_a_resumed_run_equals_an_unbroken_one(protection, tmp_path):
    options = SAVING | {"lr_scheduler_type": "linear", "train_sampling_strategy": "random"}
    unbroken, unbroken_keeper = after_old_task(protection)
    make_trainer(unbroken, unbroken_keeper, tmp_path / "first", **options).train()
    saved = load_file(tmp_path / "first" / f"checkpoint-{STEPS}" / "model.safetensors")
    assert torch.equal(saved["layers.2.weight"], unbroken.layers[2].weight)

    for step in (SAVED_STEP, STEPS):
        model = cases.Network().double()
        keeper = lk.Keeper(model)
        trainer = make_trainer(
            model, keeper, tmp_path / "second", restore_callback_states_from_checkpoint=True, **options
        )
        trainer.train(str(tmp_path / "first" / f"checkpoint-{step}"))
        assert torch.equal(weights(model), weights(unbroken))
        cases.assert_same_state(keeper, unbroken_keeper)


def settled_at(step, data, protection="kronecker"):
    """A plain loop's weights at that step and at the end."""
    model, keeper = after_old_task(protection)
    with keeper.attach(optimizer := cases.adam(model)) as handle:
        cases.train(model, optimizer, data[:step], clip=0.5)
        before = weights(model)
        handle.settle()
        middle = weights(model)
        assert not torch.equal(middle, before), "no update was due"
        cases.train(model, optimizer, data[step:], clip=0.5)
    return middle, weights(model)


@pytest.mark.parametrize("protection", ["kronecker", "budget"])
def test_what_is_evaluated_and_saved_has_had_its_pull(protection, tmp_path):
    class Watching(TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            evaluated.append(weights(model))

    expected, _ = settled_at(SAVED_STEP, cases.batches(2, STEPS), protection)
    evaluated, (model, keeper) = [], after_old_task(protection)
    options = SAVING | {"eval_strategy": "steps", "eval_steps": SAVED_STEP, "eval_dataset": rows(2, 8)}
    make_trainer(model, keeper, tmp_path, callbacks=[Watching()], **options).train()
    model.load_state_dict(load_file(tmp_path / f"checkpoint-{SAVED_STEP}" / "model.safetensors"))
    assert torch.equal(weights(model), evaluated[0])
    torch.testing.assert_close(weights(model), expected)


def test_resumes_in_the_same_process_after_an_interruption(tmp_path):
    _, expected = settled_at(SAVED_STEP, cases.batches(2, STEPS))
    model, keeper = after_old_task("kronecker")
    with pytest.raises(KeyboardInterrupt):
        make_trainer(model, keeper, tmp_path, callbacks=[Crash(18)], **SAVING).train()
    make_trainer(model, keeper, tmp_path, **SAVING).train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(model), expected)


def test_a_resume_without_the_state_fails_even_beside_another_runs(tmp_path):
    model, keeper = after_old_task("fisher")
    make_trainer(model, keeper, tmp_path / "run", max_steps=2, **SAVING).train()
    bare = shutil.copytree(tmp_path / "run" / "checkpoint-2", tmp_path / "bare")
    (bare / "keeper.safetensors").unlink()
    with pytest.raises(lk.LayerkeepError, match=r"cannot resume.*bare.keeper.safetensors"):
        make_trainer(model, keeper, tmp_path / "run").train(str(bare))


def test_a_resume_never_drops_a_task_or_a_setting_silently(tmp_path):
    model, keeper = after_old_task("fisher")
    make_trainer(model, keeper, tmp_path, max_steps=2, **SAVING).train()
    keeper.strength = 7
    with pytest.warns(lk.LayerkeepWarning, match="not with strength=7"):
        make_trainer(model, keeper, tmp_path, max_steps=3).train(resume_from_checkpoint=True)
    keeper.consolidate(cases.batches(2, 2), name="second")
    with pytest.raises(lk.LayerkeepError, match="before 'second' was consolidated"):
        make_trainer(model, keeper, tmp_path).train(resume_from_checkpoint=True)
    assert keeper.tasks == ("task 1", "second")


@pytest.mark.parametrize("protection", ["kronecker", "si"])
def test_the_best_model_comes_back_as_evaluated_with_its_own_state(protection, tmp_path):
    model, keeper = after_old_task(protection)
    trainer = make_trainer(
        model,
        keeper,
        tmp_path,
        eval_dataset=rows(2, 8),
        eval_strategy="steps",
        eval_steps=SAVED_STEP,
        load_best_model_at_end=True,
        metric_for_best_model="earliness",
        **SAVING,
    )
    trainer.compute_metrics = lambda _: {"earliness": -trainer.state.global_step}
    trainer.train()
    best = tmp_path / f"checkpoint-{SAVED_STEP}"
    torch.testing.assert_close(
        dict(model.state_dict()), load_file(best / "model.safetensors"), rtol=0, atol=0
    )
    if protection == "si":
        saved = lk.Keeper.load(best / "keeper.safetensors", model)
        assert torch.equal(cases.path_integral(keeper), cases.path_integral(saved))
    before = weights(model)
    keeper.attach(cases.adam(model)).remove()
    assert torch.equal(weights(model), before), "an update was left for the next run"


def tokens(first, count):
    """Sequences that count upwards, or downwards, from a random start."""
    starts = torch.randint(16, (count, 1), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in (starts + first * torch.arange(8)) % 16]


def lora_after_old_task(protection, folder, **options):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=16, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.initializer_range = 0.2
    lora = LoraConfig(r=4, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(GPT2LMHeadModel(config), lora)
    keeper = lk.Keeper(model, **PROTECTIONS[protection])
    trainer = make_trainer(model, keeper if protection == "si" else None, folder, tokens(1, 32), **options)
    trainer.train()
    keeper.consolidate(trainer.get_train_dataloader())
    return model, keeper


def old_loss(model):
    batch = torch.stack([row["input_ids"] for row in tokens(1, 32)])
    with torch.no_grad():
        return model.eval()(batch, labels=batch).loss.item()


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_lora_with_mixed_precision_accumulation_and_resume(protection, tmp_path):
    options = {"bf16": True, "learning_rate": 2e-2, "optim": "adamw_torch_fused", "max_steps": 10}
    new = options | {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 5}
    model, keeper = lora_after_old_task(protection, tmp_path, **options)
    start, initial = old_loss(model), {name: value.clone() for name, value in model.state_dict().items()}
    assert all("lora_" in name for name in keeper.structure)

    make_trainer(model, keeper, tmp_path, tokens(-1, 48), **new).train()
    protected, unbroken = old_loss(model), weights(model)
    if protection == "budget":
        assert keeper.forecast().total <= 1.001 * keeper.budget
    make_trainer(model, lk.Keeper(model), tmp_path, tokens(-1, 48), **new).train(
        str(tmp_path / "checkpoint-5")
    )
    assert torch.equal(weights(model), unbroken)

    model.load_state_dict(initial)
    make_trainer(model, None, tmp_path / "plain", tokens(-1, 48), **new).train()
    assert protected - start < 0.5 * (old_loss(model) - start)


def test_refuses_what_is_not_a_keeper_and_a_keeper_of_another_model(tmp_path):
    model, keeper = after_old_task("fisher")
    with pytest.raises(lk.LayerkeepError, match="takes a Keeper, not Network"):
        KeeperCallback(model)
    with pytest.raises(lk.LayerkeepError, match="holds none of this model's parameters"):
        make_trainer(cases.Network().double(), keeper, tmp_path).train()
