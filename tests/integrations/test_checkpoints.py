"""A checkpoint holds the Keeper before anything else is done with it, however it comes to be written."""

import signal
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trainer_cases as cases
import transformers
from trainer_cases import after_old_task, weights

import layerkeep as lk
from layerkeep.integrations.transformers import KeeperCallback

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")

ROWS = [{"inputs": inputs, "labels": label} for inputs, label in zip(*cases.task(2, 48), strict=True)]


def make_trainer(folder, *callbacks, **options):
    model, keeper = after_old_task("fisher")
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(str(folder), max_steps=6, **quiet, **options)
    callbacks = [*callbacks, KeeperCallback(keeper)]
    return transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=callbacks)


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step"])
def test_the_checkpoint_on_sigterm_resumes_exactly(event, tmp_path):
    def request(args, state, control, **_):
        if state.global_step == 2:
            for callback in stopped.callback_handler.callbacks:
                if manager := getattr(callback, "jit_manager", None):
                    manager.execute_jit_checkpoint()

    preemption, handler = transformers.TrainerCallback(), signal.getsignal(signal.SIGTERM)
    setattr(preemption, event, request)
    try:
        stopped = make_trainer(tmp_path, preemption, enable_jit_checkpoint=True, save_strategy="no")
        stopped.train()
    finally:
        signal.signal(signal.SIGTERM, handler)
    resumed = make_trainer(tmp_path, save_strategy="no")
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(stopped.model))


def test_the_older_checkpoint_stays_if_the_keeper_cannot_be_written(tmp_path, monkeypatch):
    save = lk.Keeper.save

    def save_once(keeper, path, **options):
        if path.parent.name != "checkpoint-2":
            raise OSError("No space left on device")
        save(keeper, path, **options)

    monkeypatch.setattr(lk.Keeper, "save", save_once)
    with pytest.raises(OSError, match="No space"):
        make_trainer(tmp_path, save_steps=2, save_total_limit=1).train()
    assert [path.parent.name for path in tmp_path.glob("*/trainer_state.json")] == ["checkpoint-2"]
    assert lk.Keeper.load(tmp_path / "checkpoint-2" / "keeper.safetensors", cases.Network()).tasks


@pytest.mark.parametrize("strategy", ["checkpoint", "all_checkpoints"])
def test_an_uploaded_checkpoint_holds_the_keeper(strategy, tmp_path, monkeypatch):
    uploads = []

    def upload_folder(folder_path, path_in_repo=None, **_):
        if path_in_repo:
            uploads.append((Path(folder_path) / "keeper.safetensors").is_file())
        done = Future()
        done.set_result(None)
        return done

    hub = SimpleNamespace(
        upload_folder=upload_folder, create_repo=lambda *_, **__: SimpleNamespace(repo_id="a/b")
    )
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    make_trainer(tmp_path, save_steps=3, push_to_hub=True, hub_model_id="a/b", hub_strategy=strategy).train()
    assert uploads == [True, True]
