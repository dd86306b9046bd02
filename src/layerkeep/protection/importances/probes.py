"""No quadratic at all: only the KL term on the probes protects."""

from layerkeep.protection.importances.registry import FinishedTask, importance
from layerkeep.protection.terms import Term


@importance("probes", default_strength=1.0, needs_data=False, is_quadratic=False)
def nothing(finished: FinishedTask) -> list[Term]:
    return []
