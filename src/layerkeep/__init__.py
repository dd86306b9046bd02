"""Teach a trained PyTorch model new things while it keeps what it knew."""

import importlib.util
from typing import TYPE_CHECKING

# A name is imported when it is first used, so that nobody waits for the libraries of the others.
# A new one goes here and, for type checkers and the docs, into the imports below.
_NAMES_BY_MODULE = {
    "assessing.audit_result": ["Audit"],
    "assessing.auditing": ["audit"],
    "assessing.update_analysis": ["UpdateAnalysis", "analyze_update"],
    "writing.generation": ["self_generated"],
    "apps.classifier.learning.inference": ["LoadedModel", "load_model"],
    "learning_rates": ["parameter_groups"],
    "profiling.comparison": ["Comparison", "compare_profiles"],
    "profiling.layer_profile": ["Profile"],
    "profiling.profiler": ["profile"],
    "protection.forecast": ["Forecast"],
    "protection.keeper": ["Keeper"],
    "protection.stepping.handle": ["Handle"],
    "repairing.merging": ["merge"],
    "repairing.repairs": ["repair"],
    "schedules": ["Geometric", "Linear", "Measured", "Step", "Uniform"],
    "system.errors": ["LayerkeepError", "LayerkeepWarning"],
}

if TYPE_CHECKING:
    from layerkeep.apps.classifier.learning.inference import LoadedModel as LoadedModel
    from layerkeep.apps.classifier.learning.inference import load_model as load_model
    from layerkeep.assessing.audit_result import Audit as Audit
    from layerkeep.assessing.auditing import audit as audit
    from layerkeep.assessing.update_analysis import UpdateAnalysis as UpdateAnalysis
    from layerkeep.assessing.update_analysis import analyze_update as analyze_update
    from layerkeep.learning_rates import parameter_groups as parameter_groups
    from layerkeep.profiling.comparison import Comparison as Comparison
    from layerkeep.profiling.comparison import compare_profiles as compare_profiles
    from layerkeep.profiling.layer_profile import Profile as Profile
    from layerkeep.profiling.profiler import profile as profile
    from layerkeep.protection.forecast import Forecast as Forecast
    from layerkeep.protection.keeper import Keeper as Keeper
    from layerkeep.protection.stepping.handle import Handle as Handle
    from layerkeep.repairing.merging import merge as merge
    from layerkeep.repairing.repairs import repair as repair
    from layerkeep.schedules import Geometric as Geometric
    from layerkeep.schedules import Linear as Linear
    from layerkeep.schedules import Measured as Measured
    from layerkeep.schedules import Step as Step
    from layerkeep.schedules import Uniform as Uniform
    from layerkeep.system.errors import LayerkeepError as LayerkeepError
    from layerkeep.system.errors import LayerkeepWarning as LayerkeepWarning
    from layerkeep.writing.generation import self_generated as self_generated
else:
    __all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        module = f"{__name__}.{name}"
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(module):
            return importlib.import_module(module)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
