import copy

import pytest
import tiny_language_models as tiny
import torch
import torch.nn.functional as F
from repair_cases import accuracy, clusters, counted, fitted, lora_tuning, new_text, snapshot
from torch import nn

import layerkeep as lk


def network(classes):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, classes))


def test_a_merge_does_both_tasks_where_the_average_does_not():
    base, tasks = network(6), [clusters([0, 1, 2]), clusters([3, 4, 5])]
    tunings = [fitted(copy.deepcopy(base), *task) for task in tasks]
    before = snapshot(base, *tunings)
    merged = lk.merge(base, [(model, [task[0]]) for model, task in zip(tunings, tasks, strict=True)])
    average = copy.deepcopy(tunings[0])
    for value, other in zip(average.parameters(), tunings[1].parameters(), strict=True):
        value.data.lerp_(other, 0.5)

    def error(model):
        return sum((model(x) - own(x)).square().mean() for own, (x, _) in zip(tunings, tasks, strict=True))

    assert min(accuracy(merged, *task) for task in tasks) > 0.95
    assert error(merged) < error(average) / 4
    for value in merged.parameters():
        value.data.zero_()
    assert snapshot(base, *tunings) == before


def test_heads_that_grew_apart_share_the_bases_classes_and_keep_their_own():
    base, tunings = network(2), [network(3), network(4)]
    for model in tunings:
        model[3].weight.data[:2], model[3].bias.data[:2] = base[3].weight.data, base[3].bias.data
    merged = lk.merge(base, [(model, [clusters([0])[0]]) for model in tunings])
    expected = torch.cat([tunings[0][3].weight, tunings[1][3].weight[2:]])
    assert torch.allclose(merged[3].weight, expected) and merged[3].out_features == 5


def test_unnamed_rows_from_the_bases_head_keep_the_bases_names():
    base, tunings = network(2), [network(2), network(3)]
    base.pretrained_cfg = tunings[0].pretrained_cfg = {"label_names": ["cat", "dog"]}
    tunings[1][3].weight.data[:2] = base[3].weight.data
    merged = lk.merge(base, [(model, [clusters([0])[0]]) for model in tunings])
    assert merged.pretrained_cfg["label_names"] == ["cat", "dog", "2:2"]


def test_adapters_of_any_rank_merge_as_their_whole_models_do():
    base, one = lora_tuning()
    other = tiny.with_lora(tiny.llama(), r=3, init_lora_weights=False, target_modules=["q_proj"])
    data = new_text(), tiny.written_by(base, 12)
    merged = lk.merge(base, list(zip((one, other), data, strict=True)))
    wholes = [copy.deepcopy(model).merge_and_unload() for model in (one, other)]
    assert type(merged) is type(base)
    torch.testing.assert_close(
        merged.state_dict(), lk.merge(base, zip(wholes, data, strict=True)).state_dict()
    )


def test_tunings_that_do_not_belong_together_are_refused():
    base, data = tiny.llama(), new_text()
    unrelated = tiny.llama()
    for value in unrelated.parameters():
        value.data.normal_()
    for other, message in (
        (tiny.llama(size=44), "differ in the shape"),
        (unrelated, "tuning 2 .* unrelated"),
    ):
        with pytest.raises(lk.LayerkeepError, match=message):
            lk.merge(base, [(base, data), (other, data)])
    with pytest.raises(lk.LayerkeepError, match="do not belong together"):
        lk.merge(network(2), [(base, data), (base, data)])
    for tunings in ([(base, data)], [base, base]):
        with pytest.raises(lk.LayerkeepError, match="at least two pairs"):
            lk.merge(base, tunings)


def reported(*arguments, **options):
    reports = []
    return lk.merge(*arguments, report=reports.append, **options), reports[0].to_dict()


def test_each_task_is_reported_among_its_own_classes_on_rows_that_are_held_out():
    base, (inputs, _), seen = network(2), clusters([0, 1, 2], 50), []
    tunings = [fitted(network(3), *clusters([0, 1, 2]), 5), fitted(network(4), *clusters([1, 2, 3]), 5)]
    tunings[0].register_forward_hook(lambda _, given, __: seen.append(given[0]))  # a solve's passes end early
    merged, found = reported(base, [(model, [inputs]) for model in tunings])
    held_out = seen[-1]
    assert len(held_out) == found["tasks"][0]["samples"] == 10 and found["tasks"][0]["held_out"]
    for task, own, places in zip(found["tasks"], tunings, ([0, 1, 2], [0, 1, 3, 4]), strict=True):
        logits = merged(held_out)[:, places]
        expected = F.kl_div(logits.log_softmax(1), own(held_out).softmax(1), reduction="batchmean")
        assert task["drift"] == pytest.approx(expected.item(), rel=1e-3)
        assert task["agreement"] == pytest.approx(
            accuracy(lambda _, logits=logits: logits, None, own(held_out).argmax(1))
        )


def test_the_average_is_kept_where_the_solve_is_worse():
    """Eight fitted rows of each task say little about sixteen inputs, and the solve overfits them."""
    base = nn.Linear(16, 1)
    torch.manual_seed(0)
    tunings, rows = [copy.deepcopy(base), copy.deepcopy(base)], torch.randn(2, 10, 16)
    tunings[1].weight.data += 0.2 * torch.randn(16)
    merged, found = reported(base, [(model, [own]) for model, own in zip(tunings, rows, strict=True)])
    totals = {name: sum(task[name]["drift"] for task in found["tasks"]) for name in ("solve", "average")}
    assert found["method"] == "average" and totals["average"] < totals["solve"]
    assert torch.allclose(merged.weight, (tunings[0].weight + tunings[1].weight) / 2)


def test_bare_encoders_are_checked_on_their_values():
    base, other = tiny.llama().model, counted(tiny.llama(), 0.003, 2).model
    _, found = reported(base, [(base, new_text()), (other, new_text())])
    assert found["tasks"][0]["likelihood"] == "cosine" and found["tasks"][0]["drift"] > 0


def rope(theta):
    return tiny.llama(rope_parameters={"rope_type": "default", "rope_theta": theta})


@pytest.mark.parametrize("order", [1, -1])
def test_what_one_tuning_changed_in_its_settings_acts_in_the_merge(order):
    first, second = tiny.llama(rms_norm_eps=0.1).eval(), rope(5.0).eval()
    first.generation_config.eos_token_id, second.generation_config.eos_token_id = 2, [0, 3]
    second.generation_config.repetition_penalty = 1.5
    before = snapshot(first, second)
    merged, _ = reported(tiny.llama(), [(first, new_text()), (second, new_text())][::order])
    both = tiny.llama(rms_norm_eps=0.1, rope_parameters=second.config.rope_parameters)
    assert tiny.true_drift(both, merged, new_text()) < 1e-6 < tiny.true_drift(first, merged, new_text())
    assert sorted(merged.generation_config.eos_token_id) == [0, 2, 3]
    assert merged.generation_config.repetition_penalty == 1.5
    for value in merged.parameters():
        value.data.zero_()
    assert snapshot(first, second) == before and first.generation_config.eos_token_id == 2


def test_a_setting_that_two_tunings_changed_apart_is_refused_unless_it_is_harmless():
    with pytest.raises(lk.LayerkeepError, match="1 and 2 changed rope_theta"):
        lk.merge(tiny.llama(), [(rope(theta), new_text()) for theta in (5.0, 6.0)])
    tunings = [(tiny.llama(pad_token_id=pad), new_text()) for pad in (1, 2)]
    assert reported(tiny.llama(), tunings)[0].config.pad_token_id == 1
