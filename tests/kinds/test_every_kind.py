"""Every kind, with no further argument, through the callback, the functions and the commands."""

import copy
import json
import wave

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny_kinds import CASES, collate, sentence_model, wreck
from tiny_trainings import QUIET, STEPS, made, texts, train

import layerkeep as lk
from layerkeep.cli import main
from layerkeep.integrations.transformers import KeeperCallback

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


def sees_each_output(base, tuned, keeper, batches, outputs, likelihood, tokenizer):
    drift = keeper.forecast().total
    assert keeper.forecast().likelihood == likelihood and drift > 0
    trained = copy.deepcopy(tuned.state_dict())
    for output in outputs:
        tuned.load_state_dict(base.state_dict())
        assert keeper.forecast().total < 1e-4
        wreck(tuned, *output)
        found = lk.audit(base, tuned, batches, tokenizer=tokenizer, layers="stage")
        assert found.likelihood == likelihood and likelihood in str(found)
        assert min(found.drift, keeper.forecast().total) > 0.05, output
    tuned.load_state_dict(trained)
    fronts, options = [], {"samples": 12, "steps": 3, "strength": 1, "tokenizer": tokenizer}
    lk.repair(base, tuned, new=batches, report=fronts.append, **options)
    assert fronts[0].chosen.drift < fronts[0].points[0].drift and likelihood in str(fronts[0])


@pytest.mark.parametrize("name", CASES)
def test_the_callback_an_audit_and_a_repair_see_each_output(tmp_path, name):
    case = CASES[name]
    base, rows = made(case)
    tuned, callback = copy.deepcopy(base), KeeperCallback(samples=12)
    assert train(tmp_path, case, tuned, rows, callback).state.log_history[-1]["drift"] > 0
    batches = [collate(rows[:9]), collate(rows[9:])]
    sees_each_output(base, tuned, callback.keeper, batches, case.outputs, case.likelihood, case.processor())
    lk.Keeper(base).consolidate(batches[:1])


def test_so_they_do_under_the_trainer_of_sentence_transformers(tmp_path):
    import sentence_transformers as st

    torch.manual_seed(0)
    base = sentence_model(tmp_path / "base")
    tuned, callback = copy.deepcopy(base), KeeperCallback(samples=24, keep=["w1 w2"])
    st.SentenceTransformerTrainer(
        tuned,
        st.SentenceTransformerTrainingArguments(str(tmp_path), **QUIET | STEPS),
        train_dataset=datasets.Dataset.from_dict({"anchor": texts(12), "positive": texts(12, 1)}),
        loss=st.sentence_transformer.losses.MultipleNegativesRankingLoss(tuned),
        callbacks=[callback],
    ).train()
    last = next(name for name, _ in tuned.named_parameters() if name.endswith("0.output.dense.weight"))
    sees_each_output(base, tuned, callback.keeper, [texts(16)], [(last,)], "cosine", None)


def test_the_callback_holds_the_drift_down(tmp_path):
    drifts = []
    for callback in (None, KeeperCallback()):
        base, rows = made(case := CASES["tagger"])
        train(tmp_path, case, tuned := copy.deepcopy(base), rows, callback, max_steps=20)
        drifts.append(lk.audit(base, tuned, [collate([case.row() for _ in range(16)])]).drift)
    assert drifts[1] < 0.7 * drifts[0]


def test_checkpoints_hide_the_inputs_of_every_tuning_and_resume_exactly(tmp_path):
    case, saving = CASES["detector"], {"save_strategy": "steps", "save_steps": 2}
    model, rows = made(case)
    train(tmp_path, case, model, rows, callback := KeeperCallback(), **saving)

    def shows(state, row):
        return any(row["pixel_values"].numpy().tobytes() in each.numpy().tobytes() for each in state.values())

    assert shows(callback.keeper.state_dict(), rows[0])
    assert not shows(load_file(tmp_path / "checkpoint-2/keeper.safetensors"), rows[0])
    train(tmp_path, case, resumed := made(case)[0], rows, again := KeeperCallback(), "checkpoint-2", **saving)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    later = [case.row() for _ in range(6)]
    train(tmp_path / "later", case, resumed, later, again, **saving)
    assert shows(again.keeper.state_dict(), rows[0])
    with pytest.warns(lk.LayerkeepWarning, match="does not resume exactly"):
        train(
            tmp_path / "later", case, resumed, later, stranger := KeeperCallback(), "checkpoint-2", **saving
        )
    assert not shows(stranger.keeper.state_dict(), rows[0])


def test_a_loop_of_ones_own_gets_the_same_stand_ins():
    model, rows = made(CASES["extractive"])
    keeper = lk.Keeper(model)
    keeper.consolidate(near=[collate(rows)])
    wreck(model, "qa_outputs.weight", 1)
    assert "probes" in repr(keeper) and keeper.forecast().total > 0.1


def test_a_new_head_and_an_option_for_text_are_named(tmp_path):
    model, rows = made(case := CASES["classifier"])
    with pytest.raises(lk.LayerkeepError, match="length= is for a language model"):
        train(tmp_path, case, model, rows, KeeperCallback(length=8))
    model.classifier.weight.data *= 0.01
    with pytest.warns(lk.LayerkeepWarning, match="new head"):
        lk.Keeper(model).consolidate(near=[collate(rows)])


def write_data(folder, name):
    """With the header that such data usually has."""
    folder.mkdir()
    lines, rng = texts(6), np.random.default_rng(0)
    for number in range(6):
        if name in ("whisper", "ctc"):
            with wave.open(str(folder / f"{number}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes(rng.integers(-9000, 9000, 100 + 20 * number, np.int16).tobytes())
        elif name in ("detector", "segmenter", "two towers", "vision-language"):
            Image.fromarray(rng.integers(0, 255, (20, 20, 3), np.uint8)).save(folder / f"{number}.png")
    header = {
        "extractive": "question,context",
        "seq2seq": "prompt,completion",
        "sentences": "anchor,positive",
    }
    if name in ("two towers", "vision-language"):
        rows = ["image,text", *(f"{number}.png,{line}" for number, line in enumerate(lines))]
    elif any(folder.iterdir()):
        return folder
    else:
        rows = [header.get(name, "text,other"), *(f"{line},{line[::-1]}" for line in lines)]
    (folder / "rows.csv").write_text("\n".join(rows))
    return folder / "rows.csv"


@pytest.mark.parametrize("name", [*list(CASES)[2:], "sentences"])
def test_the_commands_load_it_and_write_it_back(tmp_path, capsys, name):
    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments), "--json", "--samples", "6"])
        out, err = capsys.readouterr()
        assert not stop.value.code, err
        return json.loads(out)

    case, data = CASES.get(name), write_data(tmp_path / "data", name)
    model = made(case)[0] if case else sentence_model(tmp_path / "encoder")
    base, tuned, repaired, merged = (tmp_path / each for each in ("base", "tuned", "repaired", "merged"))
    model.save_pretrained(str(base))
    for value in model.parameters():
        value.data *= 1 + 0.2 * torch.randn_like(value)
    model.save_pretrained(str(tuned))
    if case:
        case.processor().save_pretrained(base)
    command("repair", base, tuned, "--new", data, "--steps", 0, "--strength", 1, "--out", repaired)
    command("merge", base, tuned, repaired, "--data", data, data, "--out", merged)
    found = command("audit", base, merged, "--old", data, "--layers", "stage")
    assert found["drift"] > 0 and found["likelihood"] == (case.likelihood if case else "cosine")
    stored = [json.loads((each / "config.json").read_text())["architectures"] for each in (base, merged)]
    assert stored[0] == stored[1] and (case or (merged / "modules.json").exists())
