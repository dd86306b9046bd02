import json
from pathlib import Path

import pytest
import tiny_language_models as tiny
from repair_cases import lora_tuning

import layerkeep as lk


@pytest.fixture(autouse=True)
def _checkpoints(layerkeep):
    base, tuned = lora_tuning()
    base.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    tuned.save_pretrained("adapter")


def test_prompts_are_grouped_by_their_label_and_a_limit_fails_on_them(layerkeep, document):
    Path("old.csv").write_text("Prompt;Team\nw4 w5 w6;sums\nw7 w8;<manners>\nw9 w20;sums\n")
    options = ("--old", "old.csv", "--label-column", "team", "--max-lost", 0.1)
    same = document("audit", "base", "base", *options)
    assert same["passed"] and {name: each["count"] for name, each in same["abilities"].items()} == {
        "sums": 2,
        "<manners>": 1,
    }
    Path("new.txt").write_text("w10 w11 w12 w13\n")
    failed = layerkeep("audit", "base", "adapter", *options, "--new", "new.txt", "--samples", 3, "--json")
    found = json.loads(failed.out)
    assert failed.status == 1 and "More than 10% of the answers is lost" in failed.err and not found["passed"]
    assert "near the new task" in found["abilities"] and found["examples"][0]["is_lost"]


@pytest.mark.filterwarnings("ignore:.*offloaded")
def test_an_offloaded_base_gives_the_same_answers(document):
    Path("old.txt").write_text("w4 w5 w6\n")
    command = "audit", "base", "adapter", "--old", "old.txt"
    plain = document(*command)["examples"]
    assert plain and document(*command, "--max-memory", "cpu=18KB")["examples"] == plain


def test_a_limit_that_nothing_was_checked_against_is_not_passed(layerkeep):
    finished = layerkeep("audit", "base", "adapter", "--samples", 2, "--max-lost", 0.5)
    assert finished.status == 1 and "nothing to go by" in finished.err
    assert finished.out.startswith("No answers were checked")
    assert "below 1" in layerkeep("audit", "base", "adapter", "--max-lost", 5).err
    assert "a column of --old" in layerkeep("audit", "base", "adapter", "--label-column", "team").err


@pytest.mark.parametrize(
    "words", ["--tasks a b c", "--tasks=a,b c", "--tasks a, b, c", "--tasks a --seed 1 --tasks b,c"]
)
def test_several_tasks_follow_one_option(layerkeep, monkeypatch, words):
    def audit(*_, tasks, **__):
        raise lk.LayerkeepError("+".join(tasks))

    monkeypatch.setattr(lk, "audit", audit)
    assert "a+b+c" in layerkeep("audit", "base", "adapter", *words.split()).err
