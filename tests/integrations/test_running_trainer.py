"""What `running_trainer` assumes of Transformers. If one of these fails, Trainer has changed."""

import pytest
import trainer_cases as cases
import transformers

import layerkeep as lk
from layerkeep.integrations.running_trainer import RunningTrainer

ROWS = [{"inputs": inputs, "labels": label} for inputs, label in zip(*cases.task(2, 16), strict=True)]


class Spy(transformers.TrainerCallback):
    def __init__(self):
        self.events = []

    def on_train_begin(self, args, state, control, **_):
        self.running = RunningTrainer()
        self.running.call_first(self)
        self.running.before_evaluation(lambda: self.events.append("before evaluation"))
        self.running.before_checkpoint(lambda folder: self.events.append((folder, list(folder.glob("*")))))

    def on_prediction_step(self, args, state, control, **_):
        self.events.append("prediction")

    def on_train_end(self, args, state, control, **_):
        RunningTrainer().release()


def make_trainer(folder, spy, steps):
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=steps, save_steps=2, eval_strategy="steps", eval_steps=2, **quiet
    )
    return transformers.Trainer(
        cases.Network().double(), arguments, train_dataset=ROWS, eval_dataset=ROWS[:2], callbacks=[spy]
    )


def test_it_finds_the_trainer_and_comes_before_each_evaluation_and_checkpoint(tmp_path):
    trainer = make_trainer(tmp_path, spy := Spy(), 2)
    trainer.train()
    assert (spy.running.trainer, spy.running.resumed_folder) == (trainer, None)
    assert trainer.callback_handler.callbacks[0] is spy
    assert spy.events == ["before evaluation", "prediction", (tmp_path / "checkpoint-2", [])]
    assert not vars(trainer).keys() & {"evaluate", "save_model"}


@pytest.mark.parametrize("is_named", [True, False])
def test_it_finds_the_folder_that_a_run_resumes_from(is_named, tmp_path):
    make_trainer(tmp_path, Spy(), 2).train()
    trainer = make_trainer(tmp_path / "elsewhere" if is_named else tmp_path, spy := Spy(), 3)
    trainer.train(str(tmp_path / "checkpoint-2") if is_named else True)
    assert spy.running.resumed_folder == tmp_path / "checkpoint-2"


def test_outside_a_run_it_says_what_to_use():
    with pytest.raises(lk.LayerkeepError, match="attach"):
        RunningTrainer()
