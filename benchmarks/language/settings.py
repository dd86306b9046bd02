"""The model, task and sizes of a short tuning."""

from dataclasses import dataclass

PYTHIA_14M = "EleutherAI/pythia-14m"
PYTHIA_70M = "EleutherAI/pythia-70m"


@dataclass(frozen=True)
class Setting:
    name: str
    model: str
    task: str
    max_tokens: int  # longer rows are left out, so that no answer is cut
    first_rate: float
    steps: int = 80
    batch: int = 4
    validation_rows: int = 32
    test_rows: int = 48
    old_tokens: int = 64  # of each passage of old text
    old_validation_passages: int = 16
    old_test_passages: int = 20  # from WikiText-2, and as many from LAMBADA
