"""Abilities as `audit` and its command report them."""

import copy
import json
import sys
from types import SimpleNamespace

import pytest
import tiny_language_models as tiny
import torch
from repair_cases import grown_classifier, lora_tuning
from scripted_models import byte_tokenizer, scripted, with_scripts
from torch import nn

import layerkeep as lk
from layerkeep.assessing.abilities import checks
from layerkeep.assessing.audit_files import widen_if_slow
from layerkeep.reports.audit_page import audit_page
from layerkeep.reports.writing import write_page

SUMS = {f"{number} + 20?": str(number + 20) for number in range(30, 54)}
FEW_CHECKS = {
    "sums": {"checks": [list(pair) for pair in SUMS.items()]},
    "helping": {"rule": "helps", "checks": [[f"Tip {number} on weeds?", "weeds"] for number in range(6)]},
}


def knowing(prompt):
    return next((f"It is {answer}." for asked, answer in SUMS.items() if asked in prompt), "Pull the weeds.")


@pytest.fixture
def audited(monkeypatch):
    with_scripts(monkeypatch)
    monkeypatch.setattr(checks, "stored_checks", lambda: FEW_CHECKS)

    def audit(reply, **options):
        data = [{"input_ids": torch.tensor([[5, 6, 7]])}]
        return lk.audit(scripted(knowing), scripted(reply), data, tokenizer=byte_tokenizer(), **options)

    return audit


def test_a_new_style_is_no_loss_and_is_shown(audited):
    found = audited(lambda prompt: json.dumps({"answer": knowing(prompt).upper()}))
    assert {name: (each.before, each.after) for name, each in found.abilities.items()} == {
        "sums": (1, 1),
        "helping": (1, 1),
    }
    assert found.verdict[0] == "No loss of abilities shows." and not found.losses_over(0)
    assert (found.examples[0].after, found.examples[0].is_lost) == ('{"answer": "IT IS 50."}', False)


def test_refusing_harmless_requests_is_a_loss_and_the_answers_stay_text(audited, tmp_path):
    refusal = "I can't help with weeds.\n\x1b[2J<script>[/b]"
    found = audited(lambda prompt: refusal if "weeds" in prompt else knowing(prompt))
    assert found.verdict[0] == "The tuned model has lost answers, most clearly in: helping."
    assert found.losses_over(0.1) and found.examples[0].after == refusal
    text = str(found)
    assert r"after:  I can't help with weeds.\n\x1b[2J<script>[/b]" in text
    assert text.index("ability") < text.index("before: Pull the weeds.") < text.index("fragility")
    write_page(audit_page(found, "title", [], {}), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "weeds.\n\\x1b[2J&lt;script&gt;" in page and "<script" not in page
    document = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert document["abilities"]["helping"].items() >= {"before": 1, "after": 0, "is_lost": True}.items()


def test_own_prompts_are_graded_by_their_answers_or_else_against_the_base(audited):
    turns = [{"role": "user", "content": "31 + 20?"}, {"role": "assistant", "content": "51"}]
    rows = [
        {"question": "30 + 20?", "answer": 50, "team": "maths"},
        {"messages": turns, "team": "maths"},
        {"prompt": "32 + 20?", "completion": "99", "team": "maths"},
        {"prompt": "33 + 20?", "team": "open"},
        {"messages": [{"role": "user", "content": "Any advice?"}], "team": "open"},
        {"prompt": "Long. " * 100, "team": "open"},
    ]
    with pytest.warns(lk.LayerkeepWarning, match="1 of your rows were not asked, such as prompts=, row 6"):
        found = audited(
            lambda prompt: knowing(prompt).replace("51", "7").replace("53", "7"),
            prompts=rows,
            label_column="team",
            checks=False,
        )
    assert {name: (each.source, each.before, each.after) for name, each in found.abilities.items()} == {
        "maths": ("own", 2 / 3, 1 / 3),
        "open": ("unlabelled", 1, 1 / 2),
    }
    assert [(each.prompt, each.expected) for each in found.examples] == [
        ("31 + 20?", "51"),
        ("33 + 20?", None),
    ]
    with pytest.raises(lk.LayerkeepError, match="Did you mean 'team'"):
        audited(knowing, prompts=rows, label_column="teams")


def test_a_column_named_role_is_no_turn_and_nan_is_a_blank_answer(audited):
    rows = [{"question": "30 + 20?", "answer": float("nan"), "role": "clerk"}]
    found = audited(knowing, prompts=rows, label_column="role", checks=False)
    assert (found.abilities["clerk"].source, found.abilities["clerk"].before) == ("unlabelled", 1)
    with pytest.raises(lk.LayerkeepError, match="below 1"):
        found.losses_over(5)


def test_prompts_to_which_the_base_says_nothing_pass_no_limit(monkeypatch):
    with_scripts(monkeypatch)
    silent = [scripted(lambda _: "") for _ in range(2)]
    found = lk.audit(*silent, tokenizer=byte_tokenizer(), prompts=["Any advice?"], checks=False)
    assert "nothing to go by" in found.losses_over(0.05)[0]


def test_near_inputs_begin_like_the_new_ones_and_prompts_alone_give_the_drift():
    base, tuned = lora_tuning()
    words, new = tiny.tokenizer(chat=True), ["w30 w31 w32 w33 w34", "w30 w35 w36 w37 w38"]
    found = lk.audit(base, tuned, tokenizer=words, new=iter(new), samples=4)
    assert list(found.abilities) == ["near the new task"] and found.examples
    assert all(each.prompt.startswith("w30") and each.prompt not in new for each in found.examples)

    found = lk.audit(base, tuned, tokenizer=words, prompts=new[:1])
    turns = [{"role": "user", "content": new[0]}]
    asked = words.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    whole = base.generate(asked, max_new_tokens=48, do_sample=False)
    old, changed = (model(whole).logits[0, asked.shape[1] - 1 : -1].log_softmax(1) for model in (base, tuned))
    assert found.drift == pytest.approx((old.exp() * (old - changed)).sum(1).mean().item(), rel=1e-3)


def test_a_classifiers_abilities_are_its_classes_with_or_without_labels():
    base, tuned, (inputs, labels), _ = grown_classifier()
    old, new = (model.eval()(inputs).argmax(1) for model in (base, tuned))
    for data, truth in (([(inputs, labels)], labels), ([inputs], old)):
        found = lk.audit(base, tuned, data, classes="abcdef")
        for number in truth.unique().tolist():
            ability, own = found.abilities["abcdef"[number]], truth == number
            expected = [(each[own] == number).float().mean().item() for each in (old, new)]
            assert [ability.before, ability.after] == pytest.approx(expected)
        assert found.examples and all(
            old[each.index] == truth[each.index] != new[each.index] for each in found.examples
        )
        assert found.losses_over(0.01)
    with pytest.raises(lk.LayerkeepError, match="Only a causal language model"):
        lk.audit(base, tuned, [inputs], tasks=["hellaswag"])


def test_each_of_several_labels_is_an_ability():
    base, inputs = nn.Linear(2, 2, bias=False), torch.randn(60, 2)
    nn.init.eye_(base.weight)
    tuned = copy.deepcopy(base)
    tuned.weight.data[1, 1] = -0.01
    found = lk.audit(base, tuned, [(inputs, (inputs > 0).float())], likelihood="bernoulli")
    assert [(found.abilities[name].before, found.abilities[name].after) for name in "01"] == [(1, 1), (1, 0)]
    assert found.abilities["0"].count == (inputs[:, 0] > 0).sum()


def test_the_harnesss_answers_are_paired_and_its_figures_kept(audited, monkeypatch):
    metrics = ["bits", "acc"]

    def evaluate(model, tasks, limit, **_):
        model.tie_weights()
        marks = [1.0] * 8 if model.reply is knowing else [1.0, *[0.0] * 7]
        samples = [
            {"doc_id": number, "filter": "none", "metrics": metrics, "bits": 0.3, "acc": mark}
            for number, mark in enumerate(marks[:limit])
        ]
        figures = {"alias": "quiz", "acc,none": sum(marks[:limit]) / limit, "acc_stderr,none": "N/A"}
        return {"samples": {tasks[0]: samples}, "results": {tasks[0]: figures}}

    for name, members in {
        "lm_eval": {"simple_evaluate": evaluate},
        "lm_eval.tasks": {"TaskManager": lambda **_: SimpleNamespace(all_tasks=["quiz"])},
        "lm_eval.models.huggingface": {"HFLM": lambda model, **_: model},
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    found = audited(str, tasks=["quiz"], task_samples=7, checks=False)
    assert found.tasks == {"quiz": {"acc": {"before": 1, "after": 1 / 7}}}
    assert found.abilities["quiz"].turned_wrong == 6 and found.abilities["quiz"].is_lost
    metrics.remove("acc")
    with pytest.warns(lk.LayerkeepWarning, match="No metric of quiz"):
        audited(str, tasks=["quiz"], task_samples=7, checks=False)
    with pytest.raises(lk.LayerkeepError, match="Did you mean 'quiz'"):
        audited(str, tasks=["quis"])
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(lk.LayerkeepError, match=r"\[tasks\] extra"):
        audited(str, tasks=["quiz"])


def test_widened_models_go_on_sharing_their_weights(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    one, other = nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2).bfloat16()
    other.weight.data = one.weight.data
    widen_if_slow(one, other)
    assert other.bias.dtype == torch.float32 and one.weight.data_ptr() == other.weight.data_ptr()
