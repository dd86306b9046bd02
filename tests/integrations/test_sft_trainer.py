"""One added argument protects a language model, also when the trainer adds the adapter itself."""

import datasets
import pytest
import torch
import transformers
import trl
from tiny_language_models import (
    counting,
    llama,
    lora,
    protected,
    tokenizer,
    trained_weights,
    true_drift,
    written_by,
)

import layerkeep as lk
from layerkeep.integrations.transformers import KeeperCallback

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")

ROWS = [[f"w{token}" for token in row.tolist()] for row in counting(1, 48)[0]]
DATA = datasets.Dataset.from_list(
    [{"prompt": " ".join(row[:2]), "completion": " " + " ".join(row[2:])} for row in ROWS]
)


def trainer(folder, callbacks, model=None, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False, "save_strategy": "no"}
    steps = {"max_steps": 12, "learning_rate": 0.03, "logging_steps": 4, "per_device_train_batch_size": 6}
    return trl.SFTTrainer(
        model or llama(),
        trl.SFTConfig(str(folder), **quiet | steps | options),
        train_dataset=DATA,
        processing_class=tokenizer(),
        peft_config=lora(lora_dropout=0.1),
        callbacks=callbacks,
    )


def drift_of(trained):
    trained.train()
    return true_drift(llama(), trained.model, written_by(llama(), 100, seed=3))


@pytest.fixture(scope="module")
def plain_drift(tmp_path_factory):
    return drift_of(trainer(tmp_path_factory.mktemp("plain"), []))


class Reporter(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_log(self, args, state, control, logs, **_):
        self.seen.append(logs.get("drift"))


def test_the_bare_callback_protects_and_logs_the_drift(tmp_path, plain_drift):
    reporter, callback = Reporter(), KeeperCallback(strength=3)
    trained = trainer(tmp_path, [reporter, callback])
    drift = drift_of(trained)
    assert drift < 0.3 * plain_drift
    logged = [entry["drift"] for entry in trained.state.log_history]
    assert len(logged) == 4
    assert logged == reporter.seen
    assert logged[-1] == pytest.approx(callback.keeper.forecast().total)
    assert drift / 1.5 < logged[-1] < 1.5 * drift


@pytest.mark.parametrize("probes", [None, 0])
def test_a_keeper_made_before_the_adapter_protects_it(tmp_path, plain_drift, probes):
    model = llama()
    keeper = lk.Keeper(model, strength=3)
    keeper.consolidate(written_by(model), probes=probes)
    drift = drift_of(trainer(tmp_path, [KeeperCallback(keeper)], model, bf16=True))
    assert drift < 0.3 * plain_drift
    assert drift / 4 < keeper.forecast().total < 4 * drift


@pytest.mark.parametrize("settings", [{}, {"budget": 0.05}])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, settings):
    options = {"save_strategy": "steps", "save_steps": 5, "gradient_accumulation_steps": 2}
    unbroken = trainer(tmp_path, [KeeperCallback(data=written_by(llama()), **settings)], **options)
    unbroken.train()
    resumed = trainer(tmp_path, [KeeperCallback()], **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert torch.equal(trained_weights(resumed.model), trained_weights(unbroken.model))


def test_the_bare_callback_resumes_a_keeper_that_was_made_before_the_adapter(tmp_path):
    model, options = llama(), {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    unbroken = trainer(tmp_path, [KeeperCallback(protected(model))], model, **options)
    unbroken.train()
    resumed = trainer(tmp_path, [KeeperCallback()], **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert torch.equal(trained_weights(resumed.model), trained_weights(unbroken.model))


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(lk.LayerkeepError, match="not both"):
        KeeperCallback(lk.Keeper(llama()), budget=0.1)
    with pytest.raises(lk.LayerkeepError, match="budget"):
        KeeperCallback(budget=-1)
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    rows = [{"input_ids": row, "labels": row} for row in counting(1)[0]]
    with pytest.raises(lk.LayerkeepError, match="tokenizer="):
        transformers.Trainer(llama(), arguments, train_dataset=rows, callbacks=[KeeperCallback()]).train()


@pytest.mark.parametrize("layout", [{"packing": True}, {"padding_free": True, "max_length": None}])
def test_packed_rows_are_protected_and_can_be_consolidated(tmp_path, plain_drift, layout):
    callback = KeeperCallback(data=written_by(llama()), strength=3)
    trained = trainer(tmp_path, [callback], **{"max_length": 16, "max_steps": 6} | layout)
    assert drift_of(trained) < 0.3 * plain_drift
    callback.keeper.consolidate(trained.get_train_dataloader(), probes=2)
    assert callback.keeper.forecast().total < 1e-6


def test_the_best_adapter_comes_back_with_its_drift(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "logging_steps": 2}
    callback = KeeperCallback(data=written_by(llama()))
    trained = trainer(tmp_path, [callback], **saving)
    trained.args.load_best_model_at_end = True
    trained.add_callback(best := transformers.TrainerCallback())
    best.on_save = lambda args, state, control, **_: setattr(
        state, "best_model_checkpoint", str(tmp_path / "checkpoint-2")
    )
    trained.train()
    assert callback.keeper.forecast(samples=8).total == pytest.approx(trained.state.log_history[0]["drift"])
    callback.keeper.consolidate(trained.get_train_dataloader())


def test_a_keeper_with_nothing_consolidated_is_told_what_to_do(tmp_path):
    model = llama()
    with pytest.raises(lk.LayerkeepError, match=r"nothing is protected.*KeeperCallback\(\)"):
        trainer(tmp_path, [KeeperCallback(lk.Keeper(model))], model, max_steps=1).train()
