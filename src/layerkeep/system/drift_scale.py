"""What a drift means, in words."""

import math

# llama.cpp reports 0.0014 nats a token for 8-bit weights and 0.031 for its usual 4-bit ones. The other
# marks are from docs/results/language-models.md. Each band ends about midway between two marks.
_FOR_LANGUAGE_MODELS = (
    (0.005, "no more than about what 8-bit weights cause (0.0014)"),
    (0.02, "less than what the usual 4-bit weights cause (0.031)"),
    (0.05, "about what the usual 4-bit weights cause (0.031)"),
    (0.2, "more than 4-bit weights cause (0.031), and of the size that is usual for a protected tuning"),
    (1.0, "more than is usual for a protected tuning (about 0.1), so some answers may be lost"),
    (math.inf, "in the range of tunings that lost many old answers (1 and more)"),
)


def drift_in_words(drift: float, likelihood: str | None) -> str:
    """One sentence, with the number, the likelihood, and a scale where that likelihood has one.

    >>> drift_in_words(0.028, "causal-lm")
    'The drift is 0.028 nats a token (causal-lm), about what the usual 4-bit weights cause (0.031).'
    >>> drift_in_words(0.02, "categorical")
    'The drift is 0.02 nats (categorical), so on average at most 10% of the probability has moved.'
    """
    if not math.isfinite(drift):
        return "The drift is not a finite number, so the model's outputs are broken."
    drift = max(drift, 0.0)
    unit = "nats a token" if likelihood in ("causal-lm", "masked-lm") else "nats"
    size = f"The drift is {float(f'{drift:.2g}'):g} {unit}" + (f" ({likelihood})" if likelihood else "")
    if likelihood == "causal-lm":
        return f"{size}, {next(words for end, words in _FOR_LANGUAGE_MODELS if drift < end)}."
    if likelihood in ("categorical", "masked-lm"):
        moved = math.ceil(round(100 * math.sqrt(drift / 2), 6))  # Pinsker's inequality
        if moved >= 50:
            return f"{size}, which is enough to change many answers."
        return f"{size}, so on average at most {moved}% of the probability has moved."
    if likelihood == "gaussian":
        return f"{size}, so the outputs have moved by {math.sqrt(2 * drift):.2g} (root mean square distance)."
    return f"{size}."
