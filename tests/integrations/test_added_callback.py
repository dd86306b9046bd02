"""Under `layerkeep protect`, however a script treats its trainer."""

import gc
import json
import weakref

import pytest
import torch
import transformers
from tiny_language_models import adam, counting, llama, tokenizer, train, trained_weights, with_lora
from transformers.trainer_callback import CallbackHandler

import layerkeep as lk
from layerkeep.integrations.command.adding import protect_trainers
from layerkeep.integrations.command.startup.sitecustomize import Run
from layerkeep.integrations.transformers import KeeperCallback

FEW = {"samples": 12, "length": 6}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(CallbackHandler, "on_train_begin", CallbackHandler.on_train_begin)
    run = Run(json.dumps({"options": FEW, "version": "1", "notes": str(tmp_path)}))
    with protect_trainers(run):
        yield run


@pytest.fixture
def make(tmp_path):
    def trainer(kind=transformers.Trainer, model=None, first=0, **options):
        rows = [{"input_ids": row + first, "labels": row + first} for row in counting(1)[0]]
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_steps": 2}
        arguments = transformers.TrainingArguments(tmp_path / "out", max_steps=3, learning_rate=0.02, **quiet)
        return kind(model or llama(), arguments, train_dataset=rows, processing_class=tokenizer(), **options)

    return trainer


def callbacks_of(trainer):
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, KeeperCallback)]


class Overriding(transformers.Trainer):
    def train(self, *arguments):
        self.callback_handler.callbacks = [transformers.DefaultFlowCallback()]
        return super().train(*arguments)


class WithOwnLoop(transformers.Trainer):
    def train(self):
        train(self.model, adam(self.model), counting(1))


def test_it_trains_and_resumes_as_with_the_callback(run, make, tmp_path):
    added, resumed, own = make(Overriding), make(), make()
    added.train()
    assert (tmp_path / "protected").exists()
    resumed.train(str(tmp_path / "out" / "checkpoint-2"))
    run.options.clear()
    own.add_callback(callback := KeeperCallback(**FEW))
    own.train()
    assert callbacks_of(own) == [callback]
    assert added.state.log_history[-1]["drift"] > 0
    for other in (added, resumed):
        assert torch.equal(trained_weights(other.model), trained_weights(own.model))


def test_a_second_training_gets_no_second_callback(run, make):
    trainer = make()
    trainer.train()
    trainer.train()
    assert len(callbacks_of(trainer)) == 1
    run.options.clear()
    trainer.add_callback(callback := KeeperCallback(**FEW))
    trainer.train()
    assert callbacks_of(trainer) == [callback]


def test_a_later_trainer_of_the_same_model_holds_the_earlier_ones_rows(run, make, caplog):
    caplog.set_level("INFO", "layerkeep")
    model, other = llama(), llama()
    make(model=model).train()
    make(model=other, first=10).train()
    assert "earlier tunings" not in caplog.text
    make(model=with_lora(model), first=10).train()
    assert "earlier tunings" in caplog.text
    other = weakref.ref(other)
    gc.collect()
    assert other() is None


def test_a_resume_says_that_it_keeps_the_checkpoints_budget(run, make, tmp_path):
    make().train()
    run.options["budget"] = 0.1
    with pytest.warns(lk.LayerkeepWarning, match="checkpoint's budget"):
        make().train(str(tmp_path / "out" / "checkpoint-2"))


def test_options_are_not_dropped_for_a_scripts_own_callback(run, make, tmp_path):
    with pytest.raises(lk.LayerkeepError, match="of its own, which --length cannot change"):
        make(callbacks=[KeeperCallback()]).train()
    assert "of its own" in (tmp_path / "stopped").read_text()


def test_a_trainer_with_a_loop_of_its_own_takes_no_step(run, make, tmp_path):
    trainer = make(WithOwnLoop)
    with pytest.raises(lk.LayerkeepError, match="WithOwnLoop trains in a loop of its own"):
        trainer.train()
    assert torch.equal(trained_weights(trainer.model), trained_weights(llama()))
    assert (tmp_path / "stopped").exists() and not (tmp_path / "protected").exists()
