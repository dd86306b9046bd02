import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

import layerkeep as lk
from layerkeep.calling.likelihoods import FAMILIES, fisher_columns
from layerkeep.kinds import objective_of

DISTRIBUTIONS = {
    "categorical": lambda rows: distributions.Categorical(logits=rows),
    "bernoulli": lambda rows: distributions.Independent(distributions.Bernoulli(logits=rows), 1),
    "gaussian": lambda rows: distributions.Independent(distributions.Normal(rows, 1), 1),
}


def predicted(outputs, targets, likelihood=None, loss=None):
    objective = objective_of(nn.Linear(1, 1), lambda *_: outputs, likelihood, loss)
    return objective.predict((outputs, targets))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_loss_divergence_and_fisher_are_those_of_torch_distributions(name):
    family, distribution = FAMILIES[name], DISTRIBUTIONS[name]
    before, after = torch.randn(2, 5, 3, dtype=torch.float64)
    targets = distribution(before).sample()
    torch.testing.assert_close(
        family.loss(after, targets) - family.loss(before, targets),
        distribution(before).log_prob(targets) - distribution(after).log_prob(targets),
    )

    def divergence(rows):
        return distributions.kl_divergence(distribution(before), distribution(rows))

    torch.testing.assert_close(family.divergence(before, after), divergence(after))
    hessian = torch.autograd.functional.hessian(lambda rows: divergence(rows).sum(), before)
    columns = torch.stack(list(fisher_columns(family, before)), 2)
    torch.testing.assert_close(columns @ columns.mT, torch.einsum("ninj->nij", hessian))


@pytest.mark.parametrize(
    ("shape", "targets", "expected"),
    [
        ((2, 3), torch.tensor([0, 2]), "categorical"),
        ((2, 3), torch.tensor([[0], [2]], dtype=torch.uint8), "categorical"),
        ((2, 3), [0, 2], "categorical"),
        ((2, 3, 4, 4), torch.zeros(2, 4, 4).long(), "categorical"),
        ((2, 1), torch.tensor([0, 1]), "bernoulli"),
        ((2, 3), torch.ones(2, 3).bool(), "bernoulli"),
        ((2,), torch.tensor([0.5, -1.0]), "gaussian"),
        ((2, 3), torch.full((2, 3), 2.0), "gaussian"),
    ],
)
def test_plain_cases_are_inferred(shape, targets, expected):
    prediction = predicted(torch.randn(shape), targets)
    assert prediction.likelihood == expected
    assert prediction.losses().shape == (2,)


@pytest.mark.parametrize(
    ("shape", "targets"),
    [
        ((2, 3), None),
        ((2, 1), torch.tensor([0.0, 1.0])),
        ((2, 3), torch.eye(3)[:2]),
        ((2, 1), torch.tensor([0, 5])),
        ((2, 4, 5), torch.zeros(2, 4).long()),
    ],
)
def test_an_ambiguous_case_lists_the_choices(shape, targets):
    with pytest.raises(lk.LayerkeepError, match=r"ambiguous.*likelihood= one of: categorical"):
        predicted(torch.randn(shape), targets).losses()


def test_inference_sees_all_the_targets_and_not_just_the_first_batch():
    model, inputs = nn.Linear(2, 1), torch.randn(4, 2)
    data = [(inputs, torch.rand(4, 1)), (inputs, torch.rand(4, 1) + 1)]
    inferred, told = lk.Keeper(model), lk.Keeper(model)
    inferred.consolidate(data)
    told.consolidate(data, likelihood="gaussian")
    torch.testing.assert_close(inferred.state_dict(), told.state_dict())


def test_language_models_and_soft_labels_score_as_cross_entropy_does():
    logits, labels = torch.randn(3, 5, 7), torch.randint(7, (3, 5))
    labels[0, 2:] = -100
    for likelihood, expected in (
        ("masked-lm", F.cross_entropy(logits.mT, labels)),
        ("causal-lm", F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])),
    ):
        prediction = predicted(logits, labels, likelihood)
        torch.testing.assert_close(prediction.losses().sum() / prediction.units, expected)
    soft = logits[:, 1].softmax(1)
    torch.testing.assert_close(
        predicted(logits[:, 0], soft, "categorical").losses().mean(), F.cross_entropy(logits[:, 0], soft)
    )


@pytest.mark.parametrize(
    ("importance", "exact"),
    [
        ("kronecker", True),
        ("kronecker", False),
        ("fisher", False),
        ("empirical-fisher", False),
        ("mas", False),
    ],
)
def test_classes_masked_with_minus_infinity_have_no_importance(importance, exact):
    model = nn.Linear(2, 4)
    keeper = lk.Keeper(model, importance=importance)
    keeper.consolidate(
        [(torch.randn(9, 2), torch.randint(2, (9,)))],
        forward=lambda model, batch: model(batch[0]).masked_fill(torch.arange(4) > 1, -torch.inf),
        exact=exact,
    )
    model.weight.data[2:] += 1
    masked = keeper.penalty()
    model.weight.data[:2] += torch.tensor([[1], [-1]])
    assert keeper.penalty() > 1e-2
    # Unless exact, a Kronecker block keeps its floor of 1% everywhere.
    assert masked < (0.02 * keeper.penalty() if importance == "kronecker" and not exact else 1e-6)


@pytest.mark.parametrize(
    ("shape", "targets", "likelihood", "message"),
    [
        ((2, 1), torch.tensor([0, 0]), "categorical", "For a single output"),
        ((2, 3), torch.tensor([0, 1]), "causal-lm", "do not fit"),
        ((2, 3), torch.tensor([0.5, 1]), "categorical", "do not fit"),
        ((2, 3), torch.ones(2), "gaussian", "do not fit"),
        ((2, 1), torch.tensor([0, 2]), "bernoulli", "outside 0 to 1"),
        ((2, 1), torch.tensor([0, torch.nan]), "gaussian", "target is NaN"),
        ((2, 3), ["cat", "dog"], "categorical", "not numbers"),
        ((2, 3), None, "categorical", "needs targets"),
    ],
)
def test_targets_that_do_not_fit_are_named(shape, targets, likelihood, message):
    with pytest.raises(lk.LayerkeepError, match=message):
        predicted(torch.randn(shape), targets, likelihood).losses()


def test_a_reduced_loss_and_calls_that_cannot_be_guessed_are_named():
    inputs, targets, objective = torch.randn(2, 3), torch.tensor([0, 1]), objective_of(nn.Linear(3, 3))
    with pytest.raises(lk.LayerkeepError, match="reduction='none'"):
        predicted(inputs, targets, loss=F.cross_entropy).losses()
    for batch in ((inputs, targets, targets), {"pixels": inputs, "labels": targets}):
        with pytest.raises(lk.LayerkeepError, match="Pass forward="):
            objective.predict(batch)
