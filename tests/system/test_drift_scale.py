import math
import re

import pytest

from layerkeep.system.drift_scale import drift_in_words


@pytest.mark.parametrize(
    ("drift", "words"),
    [
        (-1e-9, "is 0 nats a token .*8-bit"),
        (0.0014, "8-bit"),
        (0.031, "about what the usual 4-bit"),
        (0.1, "that is usual for a protected"),
        (0.5, "may be lost"),
        (123.4, "is 120 nats .*lost many"),
        (math.nan, "broken"),
    ],
)
def test_a_language_models_drift_is_put_beside_known_ones(drift, words):
    assert re.search(words, drift_in_words(drift, "causal-lm"))


@pytest.mark.parametrize(("before", "after"), [(0.5, 0.6), (0.9, 0.7), (0.01, 0.2)])
def test_the_bound_on_the_moved_probability_holds(before, after):
    drift = before * math.log(before / after) + (1 - before) * math.log((1 - before) / (1 - after))
    bound = re.search(r"at most (\d+)%", drift_in_words(drift, "categorical"))
    assert 100 * abs(after - before) <= int(bound[1]) < 35


def test_other_likelihoods_are_not_given_a_language_models_scale():
    assert "moved by 3 " in drift_in_words(0.5 * 3**2, "gaussian")
    assert drift_in_words(0.031, "bernoulli") == "The drift is 0.031 nats (bernoulli)."
    assert drift_in_words(0.031, None) == "The drift is 0.031 nats."
