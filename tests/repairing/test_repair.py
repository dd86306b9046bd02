import copy

import pytest
import tiny_language_models as tiny
import torch
from repair_cases import (
    accuracy,
    clusters,
    counted,
    grown_classifier,
    lora_tuning,
    new_text,
    snapshot,
)

import layerkeep as lk
from layerkeep.repairing.front import Point, default_choice


def with_front(base, tuned, **options):
    fronts = []
    return lk.repair(base, tuned, report=fronts.append, **options), fronts[0]


def test_a_grown_classifier_gets_its_old_classes_back_without_labels(capsys):
    base, tuned, old, new = grown_classifier()
    before, random_state = snapshot(base, tuned), torch.get_rng_state()
    repaired = lk.repair(base, tuned, new=[new[0]], old=[old[0]], steps=12)
    assert snapshot(base, tuned) == before and torch.get_rng_state().equal(random_state)
    assert capsys.readouterr().out.count("chosen") == 1

    unseen_old, unseen_new = clusters([0, 1, 2]), clusters([3, 4, 5])
    assert accuracy(tuned, *unseen_old) < 0.6
    assert min(accuracy(repaired, *unseen_old), accuracy(repaired, *unseen_new)) > 0.95
    assert repaired[1].running_mean.equal(base[1].running_mean)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in repaired.modules())

    for value in repaired.state_dict().values():
        value.zero_()
    assert snapshot(base, tuned) == before


def test_a_repaired_adapter_keeps_its_rank_and_drifts_less_than_a_scaled_one_of_no_lower_loss():
    base, tuned = lora_tuning()
    before = snapshot(base, tuned)
    repaired, front = with_front(base, tuned, new=new_text(), tokenizer=tiny.tokenizer(), steps=9, samples=30)
    assert snapshot(base, tuned) == before
    assert [(name, value.shape, value.requires_grad) for name, value in repaired.named_parameters()] == [
        (name, value.shape, value.requires_grad) for name, value in tuned.named_parameters()
    ]
    assert {point.stage for point in front.points} == {"tuned", "solve", "distilled"}

    tokens, scaled = tiny.counting(1)[0], copy.deepcopy(tuned)
    start, end, kept = (model(input_ids=tokens, labels=tokens).loss for model in (base, tuned, repaired))
    assert (start - kept) / (start - end) > 0.9
    while scaled(input_ids=tokens, labels=tokens).loss < kept:
        for name, value in scaled.named_parameters():
            value.data *= 0.97 if "lora_B" in name else 1
    unseen = tiny.written_by(base, seed=9)
    assert tiny.true_drift(base, repaired, unseen) < tiny.true_drift(base, scaled, unseen)


def test_distillation_improves_on_the_solve_and_repeats_exactly():
    base, tuned, old, new = grown_classifier()
    options = {"new": [new[0]], "old": [old[0]], "strength": 1, "steps": 15}
    (first, front), (second, _) = (with_front(base, tuned, **options) for _ in range(2))
    _, solved, distilled = front.points
    assert distilled.loss + distilled.drift < solved.loss + solved.drift and front.chosen is distilled
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("budget", [0.002, 0.3])
def test_a_budget_is_met_and_not_wasted(budget):
    base, tuned = lora_tuning()
    repaired, front = with_front(
        base, tuned, new=new_text(), old=tiny.written_by(base, 96), budget=budget, steps=0
    )
    assert 0.6 * budget < front.chosen.drift <= budget
    assert tiny.true_drift(base, repaired, tiny.written_by(base, seed=9)) == pytest.approx(budget, rel=0.5)


def test_a_budget_that_the_tuning_meets_costs_nothing_and_one_out_of_reach_is_refused():
    base, tuned, old, new = grown_classifier()
    options = {"new": [new[0]], "old": [old[0]], "steps": 0, "report": None}
    assert torch.allclose(lk.repair(base, tuned, budget=1e3, **options)(old[0]), tuned(old[0]), atol=1e-3)
    with pytest.raises(lk.LayerkeepError, match="No repair meets the budget"):
        lk.repair(base, tuned, budget=1e-12, **options)


def test_a_whole_bfloat16_model_with_new_tokens_stays_so():
    base, tuned = tiny.llama().bfloat16(), tiny.llama()
    tuned.resize_token_embeddings(44, mean_resizing=False)
    batches = [tokens + 29 for tokens in tiny.counting(6)]
    tiny.train(tuned, tiny.adam(tuned, 0.01), batches)
    new, old = [{"input_ids": tokens} for tokens in batches], tiny.written_by(base)
    repaired, front = with_front(base, tuned.bfloat16(), new=new, old=old, strength=0.3, steps=3)
    assert {value.dtype for value in repaired.parameters()} == {torch.bfloat16}
    assert repaired.lm_head.out_features == 44 and front.points[-1].stage == "distilled"
    assert front.chosen.gain > 0.7
    assert lk.audit(base, repaired, old).drift < 0.8 * lk.audit(base, tuned, old).drift


def test_the_callers_inference_mode_changes_nothing():
    base, tuned, old, new = grown_classifier()

    def results():
        repaired = lk.repair(base, tuned, new=[new], old=[old], strength=1, steps=2, report=None)
        merged = lk.merge(base, [(base, [old]), (tuned, [new])])
        return repaired.state_dict(), merged.state_dict(), lk.audit(base, tuned, [old]).drift

    with torch.inference_mode():
        inside = results()
    torch.testing.assert_close(inside, results(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("whole_gain", "gains_and_drifts", "chosen"),
    [
        (2, [(1, 0.8), (0.99, 0.2), (0.95, 0.18), (0.8, 0.001)], 1),  # the knee brings the old inputs back
        (4, [(1, 10), (0.96, 6), (0.8, 2.1), (0.61, 1.2), (0.55, 1)], 3),  # it does not, so nats are traded
        (0.1, [(1, 10), (0.9, 6), (0.6, 2), (0.1, 0.1)], 2),  # but half of the gain stays
        (2, [(1, 0.2), (0.92, 0.02)], 1),
        (2, [(1, 0.02), (0.8, 0.01)], 0),
    ],
)
def test_the_default_choice(whole_gain, gains_and_drifts, chosen):
    points = [Point("solve", 1, whole_gain * (1 - gain), gain, drift) for gain, drift in gains_and_drifts]
    assert default_choice(points) is points[chosen]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 1, "strength": 1}, "not both"),
        ({"budget": -1}, "budget must be"),
        ({"strength": float("nan")}, "strength must be"),
        ({"steps": -1}, "steps must be"),
        ({"old": None}, "Only a language model"),
        ({"new": [torch.ones(1, 2, 4, 4)]}, "one has to be held out"),
        ({"new": []}, "no samples"),
        ({"old": [torch.full((9, 2, 4, 4), torch.nan)]}, "NaN"),
    ],
)
def test_bad_arguments_are_named(options, message):
    base, tuned, old, new = grown_classifier()
    with pytest.raises(lk.LayerkeepError, match=message):
        lk.repair(base, tuned, **{"new": [new[0]], "old": [old[0]]} | options)


def test_a_tuning_without_a_gain_is_refused():
    base, tuned = tiny.llama(), counted(tiny.llama(), 0.003, 3)
    with pytest.raises(lk.LayerkeepError, match="base comes first"):
        lk.repair(tuned, base, new=new_text(), old=new_text())
    with pytest.raises(lk.LayerkeepError, match="nothing to repair"):
        lk.repair(base, tiny.with_lora(tiny.llama()), new=new_text(), old=new_text())
