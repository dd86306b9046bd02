"""Which outputs count and how, against plain formulas."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_kinds import BERT, CASES, collate, wreck
from torch import nn

import layerkeep as lk
from layerkeep.calling.likelihoods import family_of, fisher_columns
from layerkeep.calling.probes import Probes
from layerkeep.calling.sampling import draw
from layerkeep.integrations.transformers import KeeperCallback
from layerkeep.kinds import objective_of

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


def kl(before, after):
    return F.kl_div(after.log_softmax(-1), before.softmax(-1), reduction="none").sum(-1)


def pair(make, size=0.1):
    torch.manual_seed(0)
    tuned = copy.deepcopy(base := make().eval())
    for name, _ in tuned.named_parameters():
        wreck(tuned, name, ..., size)
    return base, tuned


@pytest.mark.parametrize("likelihood", ["cosine", "categorical+cosine+bernoulli"])
def test_the_fisher_is_the_curvature_of_the_divergence(likelihood):
    family, rows = family_of(likelihood, [3, 4, 2]), torch.randn(2, 9, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(lambda after: family.divergence(rows, after).sum(), rows)
    columns = torch.stack(list(fisher_columns(family, rows)), 2)
    torch.testing.assert_close(columns @ columns.mT, torch.einsum("ninj->nij", hessian))


class Embedder(nn.Linear):
    def forward(self, inputs):
        return F.normalize(super().forward(inputs))


def test_unit_vectors_are_no_logits_and_an_audit_tells_whether_the_index_can_stay():
    (base, tuned), inputs = pair(lambda: Embedder(6, 12)), torch.randn(80, 6)
    with pytest.raises(lk.LayerkeepError, match="likelihood='cosine'"):
        lk.audit(base, tuned, [inputs])
    with pytest.raises(lk.LayerkeepError, match="likelihood='cosine'"):
        lk.Keeper(base).consolidate([(inputs, torch.randint(5, (80,)))])
    found, old, new = (
        lk.audit(base, tuned, list(inputs.split(32)), likelihood="cosine"),
        base(inputs),
        tuned(inputs),
    )
    assert found.drift == pytest.approx(1 - (old * new).sum(1).mean().item(), rel=1e-4)
    tops = [(each @ old.T - 9 * torch.eye(80)).topk(10).indices.tolist() for each in (old, new)]
    kept = sum(len({*one} & {*other}) for one, other in zip(*tops, strict=True)) / 800
    assert found.neighbours == pytest.approx(kept) and kept < 0.9 and "Build any index again" in str(found)
    worst = found.changes[0]
    assert worst.after == f"nearest to sample {tops[1][worst.index][0] + 1}"


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.topic, self.price = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, inputs):
        return self.topic(inputs), self.price(inputs)[:, 0]


def test_several_outputs_are_all_counted_or_else_named():
    (base, tuned), inputs = pair(TwoHeads), torch.randn(16, 8)
    for call in (lambda: lk.audit(base, tuned, [inputs]), lambda: lk.Keeper(base).consolidate([inputs])):
        with pytest.raises(lk.LayerkeepError, match="one likelihood for each"):
            call()
    with pytest.warns(lk.LayerkeepWarning, match="goes unseen"):
        lk.audit(base, tuned, [inputs], likelihood="categorical")
    (topic, price), (new_topic, new_price) = base(inputs), tuned(inputs)
    expected = (kl(topic, new_topic) + (price - new_price) ** 2 / 2).mean().item()
    both = "categorical+gaussian"
    assert lk.audit(base, tuned, [inputs], likelihood=both).drift == pytest.approx(expected, rel=1e-4)
    keeper = lk.Keeper(base)
    keeper.consolidate([inputs], likelihood=both, exact=True)
    base.load_state_dict(tuned.state_dict())
    assert keeper.forecast().total == pytest.approx(expected, rel=0.5)
    with pytest.raises(lk.LayerkeepError, match="for 3 outputs, and the model gives 2"):
        lk.audit(*pair(TwoHeads), [inputs], likelihood=f"{both}+cosine")
    with pytest.raises(lk.LayerkeepError, match="Did you mean 'gaussian'"):
        KeeperCallback(likelihood="categorical+gausian")


def of_extractive(old, new):
    return (kl(old.start_logits, new.start_logits) + kl(old.end_logits, new.end_logits)) / 2


def of_encoder(old, new):
    poolings = (lambda states: states.mean(1), lambda states: states[:, 0], lambda states: states[:, -1])
    states = old.last_hidden_state, new.last_hidden_state
    return sum(1 - F.cosine_similarity(*map(pooled, states)) for pooled in poolings) / 3


@pytest.mark.parametrize(
    ("make", "inputs", "oracle"),
    [
        (CASES["extractive"].make, {"input_ids": torch.arange(5, 17).view(2, 6)}, of_extractive),
        (
            lambda: transformers.BertModel(transformers.BertConfig(**BERT)),
            {"input_ids": torch.arange(5, 17).view(2, 6)},
            of_encoder,
        ),
        (
            CASES["ctc"].make,
            {"input_values": torch.arange(420.0).sin().view(2, -1)},
            lambda old, new: kl(old.logits, new.logits),
        ),
    ],
)
def test_padding_does_not_count(make, inputs, oracle):
    base, tuned = pair(make)
    ((key, values),) = inputs.items()
    room = (0, 3 * values.shape[1])
    padded = {key: F.pad(values, room), "attention_mask": F.pad(torch.ones(values.shape).long(), room)}
    expected = oracle(base(**inputs), tuned(**inputs)).mean().item()
    assert lk.audit(base, tuned, [padded], layers="stage").drift == pytest.approx(expected, rel=1e-2)


def test_a_detectors_classes_and_boxes_add_up_and_its_answer_is_shown():
    base, tuned = pair((case := CASES["detector"]).make)
    tuned.class_labels_classifier.layers[2].bias.data[1] += 5
    batch = collate([case.row() for _ in range(2)])
    old, new = (model(batch["pixel_values"]) for model in (base, tuned))
    expected = kl(old.logits, new.logits) + ((old.pred_boxes - new.pred_boxes) / 0.1).square().sum(-1) / 2
    found = lk.audit(base, tuned, [batch], classes=["cat", "dog", "cow"], layers="stage")
    assert found.drift == pytest.approx(expected.mean().item(), rel=1e-3)
    assert found.changes[0].before == "nothing" and found.changes[0].after.startswith("dog at (")


def test_an_encoder_decoder_without_labels_is_scored_on_its_own_likeliest_answer():
    base, tuned = pair(CASES["seq2seq"].make)
    tokens = torch.arange(5, 11)[None]
    answer = base.generate(tokens, max_new_tokens=12)[:, 1:].contiguous()
    expected = kl(*(model(tokens, labels=answer).logits for model in (base, tuned))).mean().item()
    found = lk.audit(base, tuned, [{"input_ids": tokens}], layers="stage")
    assert found.drift == pytest.approx(expected, rel=1e-3) and found.accuracy is None


@pytest.mark.parametrize(
    "make", [CASES["seq2seq"].make, lambda: transformers.BertModel(transformers.BertConfig(**BERT))]
)
def test_probes_of_unlike_lengths_share_a_pass_and_keep_their_drift(make):
    base, tuned = pair(make)
    rows = [torch.arange(5, 5 + length)[None] for length in (3, 7, 5)]
    batches = [
        {"input_ids": F.pad(row, (0, 2)), "attention_mask": F.pad(row, (0, 2)).clamp(max=1)} for row in rows
    ]
    objective, passes = objective_of(base), []
    probes = Probes.record(objective, objective.in_small_chunks(draw(batches, None, 0)), 0)
    expected = lk.audit(base, tuned, batches, layers="stage").drift
    tuned.register_forward_hook(lambda *_: passes.append(1))
    found = replace(probes, most_elements=1000).drift(objective_of(tuned, likelihood=objective.likelihood))
    assert found == pytest.approx(expected, rel=1e-3) and len(passes) == 1
