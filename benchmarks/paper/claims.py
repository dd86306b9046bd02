"""Each claim of the paper as a row: what it says, what the records show, and the verdict that follows."""

import statistics
from collections.abc import Iterator

import sweeps
from effects import (
    arm_lead,
    arms_of,
    column,
    ends,
    gain,
    kappa,
    lead,
    mean,
    pooled_gain,
    runs,
    swing,
    text,
    verdict_on_fact,
    verdict_on_gain,
    verdict_on_no_gain,
)
from regimes import MANY_SEEDS, REGIMES

import layerkeep as lk
from layerkeep.apps.research.sweeps.points import Difference, paired_difference

STABLE_RANKS = 0.7  # the rank correlation below which a profile's advice warns
Rows = Iterator[tuple[str, str, str]]


def _most_hopeful(leads: list[Difference]) -> Difference:
    return max(leads, key=lambda found: ends(found)[1])


def on_pretrained_networks() -> Rows:
    found = pooled_gain("fisher", "shallow")
    yield (
        "On pretrained backbones, EWC should protect the shallow layers more.",
        f"That gains {text(found)} over the three pretrained classifiers.",
        verdict_on_gain(found),
    )
    found = gain("resnet", "fisher", "β = 1")
    yield (
        "Weighting EWC by s itself loses 4 to 14 points on ResNet-18 and ResNet-50.",
        f"β = 1 gains {text(found)} on ResNet-18.",
        verdict_on_gain(found, -4),
    )
    found = gain("resnet", "fisher", "β = 0.5")
    yield "β = 0.5 gains 3 points on ResNet-18.", f"It gains {text(found)}.", verdict_on_gain(found, 3)
    leads = [arm_lead("measured", f"after each task at {c}", f"once at {c}") for c in ("1,000", "10,000")]
    yield (
        "Measuring s again after each task matters little.",
        f"It gains {text(leads[0])} and {text(leads[1])} at two strengths in `measured`.",
        verdict_on_no_gain(_most_hopeful(leads)),
    )
    yield _swing()
    found = lead(*(runs("resnet", method, seeds=MANY_SEEDS) for method in ("replay", "fisher")))
    yield (
        "On ResNets, replay beats EWC.",
        f"Replay of 5 images a class leads uniform EWC by {text(found)}.",
        verdict_on_gain(found),
    )
    found = lead(runs("minilm", "fisher"), runs("minilm", "plain"))
    yield (
        "On text, uniform EWC gains 10 points over fine-tuning.",
        f"It gains {text(found)} on MiniLM.",
        verdict_on_gain(found, 10),
    )
    found = gain("minilm", "fisher", "β = 1")
    yield "Measured weights add nothing to that.", f"β = 1 adds {text(found)}.", verdict_on_no_gain(found)


def _swing() -> tuple[str, str, str]:
    names = sorted((name for name, regime in REGIMES.items() if not regime.is_language_model), key=kappa)
    found = paired_difference(swing(names[-1]).values, swing(names[0]).values)
    listed = ", ".join(f"{swing(name).mean:z.1f} at κ = {kappa(name):.0f}" for name in names)
    return (
        "The gap in forgetting between α = 8 and α = 1/4 grows with κ.",
        f"At one strength it is {listed}. From the first to the last it grows by {text(found)}.",
        verdict_on_gain(found),
    )


def on_small_networks() -> Rows:
    found = arm_lead("shapes", "geometric", "uniform")
    yield (
        "On MediumCNN, α = 2 beats α = 1 by 2.6 points.",
        f"It gains {text(found)} in `shapes`.",
        verdict_on_gain(found, 2.6),
    )
    linear, step = (arm_lead("shapes", shape, "uniform") for shape in ("linear", "step"))
    yield (
        "Linear and step schedules beat uniform protection by 2 to 7 points.",
        f"They gain {text(linear)} and {text(step)}.",
        verdict_on_gain(_most_hopeful([linear, step]), 2),
    )
    means = {
        shape: statistics.fmean(arms_of("shapes")[shape]["scores"])
        for shape in ("geometric", "linear", "step")
    }
    found = arm_lead("shapes", max(means, key=means.get), min(means, key=means.get))
    yield (
        "The shape of the schedule matters little.",
        f"The best of the three shapes leads the worst by {text(found)}.",
        verdict_on_no_gain(found),
    )
    gaps = sweeps.recorded("small-cnn")["cases"][""]["swing"]
    found = paired_difference(gaps, [0.0] * len(gaps))
    yield (
        "At equal strength, forgetting grows with α.",
        f"From α = 1/4 to 8 it grows by {text(found)} in `small-cnn`.",
        verdict_on_gain(found),
    )
    for recipe, says in (
        ("small-cnn", "On SmallCNN, α hardly changes the accuracy."),
        ("resnet-scratch", "On a ResNet-18 trained from scratch, a geometric schedule does not help."),
    ):
        leads = {name: arm_lead(recipe, name, "α = 1") for name in arms_of(recipe) if name != "α = 1"}
        best = max(leads, key=lambda name: leads[name].mean)
        measured = f"The best other value, {best}, gains {text(leads[best])} in `{recipe}`."
        yield says, measured, verdict_on_no_gain(leads[best])
    found = arm_lead("replay-cnn", "uniform EWC", "replay")
    yield (
        "On the small CNN, EWC beats replay.",
        f"Uniform EWC leads replay of 500 samples by {text(found)} in `replay-cnn`.",
        verdict_on_gain(found),
    )
    found = arm_lead("replay-cnn", "replay with geometric EWC", "replay")
    yield "Geometric EWC adds to replay.", f"It adds {text(found)}.", verdict_on_gain(found)


def on_slca_and_tuna() -> Rows:
    found = arm_lead("slca", "α = 1.18", "α = 1")
    yield (
        "SLCA with α = 1.18 gains 0.45 to 0.7 points on ImageNet-21k weights.",
        f"It gains {text(found)} in `slca`.",
        verdict_on_gain(found, 0.45),
    )
    leads = [arm_lead("tuna", name, "α = 1") for name in ("α = 2", "α = 4")]
    yield (
        "TUNA is best away from α = 1, at 2 to 4 on ImageNet-R.",
        f"On MNIST in `tuna`, α = 2 gains {text(leads[0])} and α = 4 gains {text(leads[1])}.",
        verdict_on_gain(_most_hopeful(leads)),
    )
    leads.append(arm_lead("tuna", "α = 1/2", "α = 1"))
    found = _most_hopeful(leads)
    yield (
        "On CIFAR-100, what TUNA gains from α is small.",
        f"On MNIST, the highest interval of any α is {text(found)}.",
        verdict_on_no_gain(found),
    )


def on_curvature() -> Rows:
    profiles = {name: case["profiles"]["1"] for name, case in sweeps.recorded("backbones")["cases"].items()}
    kappas = {name: found["kappa"] for name, found in profiles.items()}
    places = {name: _place_of_largest(found["eigenvalues"]) for name, found in profiles.items()}
    leaders = {name: _leader(found["eigenvalues"]) for name, found in profiles.items()}
    yield (
        "In pretrained vision backbones, s spans two orders of magnitude, and an early layer dominates.",
        " ".join(f"{name} has κ = {kappas[name]:,.0f}, led by `{leaders[name]}`." for name in profiles),
        verdict_on_fact(min(kappas.values()) > 30 and max(places.values()) <= 2),
    )
    ratios = [
        kappas[name] / theirs for name, theirs in (("ResNet-18", 55), ("ResNet-50", 195), ("ViT-B/16", 27))
    ]
    yield (
        "κ is 55 on ResNet-18, 195 on ResNet-50, and about 27 on ViT-B/16.",
        f"Ours is {min(ratios):.0f} to {max(ratios):.0f} times that.",
        verdict_on_fact(all(0.5 < ratio < 2 for ratio in ratios)),
    )
    led = [_leader(found) == "embeddings" for found in column(runs("minilm", "start"), "eigenvalues")]
    yield (
        "The embeddings dominate a text encoder.",
        f"They dominate MiniLM on {sum(led)} of {len(led)} seeds.",
        f"{verdict_on_fact(sum(led) > len(led) / 2)} on MiniLM",
    )
    yield from _on_resnet(profiles["ResNet-18"])
    yield from _on_coupling()
    yield from _on_order()


def _on_resnet(profile: dict) -> Rows:
    couplings = [pair["rho"] for pair in profile["coupling"]]
    yield (
        "Adjacent layers are strongly coupled, with ρ from 0.76 to 1.34.",
        f"ρ runs from {min(couplings):.2f} to {max(couplings):.2f} on ResNet-18.",
        verdict_on_fact(min(couplings) > 0.5),
    )
    traces = profile["mean_trace"]
    leader, span = _leader(traces), max(traces.values()) / min(traces.values())
    yield (
        "The trace over the width finds the same dominant layer.",
        f"It is largest in `{leader}` of ResNet-18.",
        verdict_on_fact(leader == _leader(profile["eigenvalues"])),
    )
    yield (
        "That trace understates κ.",
        f"It spans {span / profile['kappa']:.0f} times κ.",
        verdict_on_fact(span < profile["kappa"]),
    )


def _on_coupling() -> Rows:
    records = runs("resnet", "curvature")
    found = paired_difference(column(records, "distant"), column(records, "adjacent"))
    yield (
        "Distant layers are coupled more than adjacent ones, on ResNet-50 and ViT-B/16.",
        f"On ResNet-18, their mean ρ differs by {text(found, 2)}.",
        verdict_on_fact(ends(found)[0] > 0),
    )
    stages, thirds = mean(records, "adjacent"), mean(records, "adjacent_thirds")
    yield (
        "Coarser layers do not bring ρ down to 0.3.",
        f"It is {stages:.2f} between ResNet-18's stages, and {thirds:.2f} between its thirds.",
        verdict_on_fact(thirds > 0.3),
    )
    share = mean(records, "block_diagonal_share")
    yield (
        "On ResNet-18, the layers' own terms are 0.71 ± 0.16 of an update's quadratic term.",
        f"They are {share:.2f} of it after plain fine-tuning.",
        verdict_on_fact(abs(share - 0.71) < 0.16),
    )


def _on_order() -> Rows:
    records = runs("resnet", "curvature")
    stability, spread = mean(records, "rank_stability"), mean(records, "spread")
    yield (
        "The order of the layers holds between batches.",
        f"Their rank correlation is {stability:.2f} on ResNet-18, with 64 samples a batch.",
        verdict_on_fact(stability > STABLE_RANKS),
    )
    yield (
        "s varies by 5 to 15% between batches.",
        f"It varies by {spread:.0%}.",
        verdict_on_fact(spread < 0.15),
    )
    after = sweeps.recorded("ordering")["cases"][""]["profiles"]
    profiles = {task: found["eigenvalues"] for task, found in after.items()}
    first, *later = map(_leader, profiles.values())
    count = later.count("layer3")
    yield (
        "From scratch, the head is the most fragile layer at first, and the third stage from task 1 on.",
        f"In `ordering`, `{first}` leads at first, and `layer3` after {count} of {len(later)} tasks.",
        verdict_on_fact(first.startswith("heads") and count > len(later) / 2),
    )
    stability = lk.compare_profiles(dict(list(profiles.items())[2:])).rank_stability
    yield (
        "From task 2 on, the order holds between tasks.",
        f"The rank correlation is {stability:.2f} in `ordering`.",
        verdict_on_fact(stability > STABLE_RANKS),
    )


def _leader(by_layer: dict[str, float]) -> str:
    return max(by_layer, key=by_layer.get).removeprefix("backbone.").removeprefix("model.")


def _place_of_largest(by_layer: dict[str, float]) -> int:
    values = list(by_layer.values())
    return 1 + values.index(max(values))
