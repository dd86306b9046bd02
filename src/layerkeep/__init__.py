"""Teach a trained PyTorch model new things while it keeps what it knew."""

from layerkeep.curvature.layer_profile import Profile, compare_profiles
from layerkeep.curvature.profiler import profile
from layerkeep.curvature.stability import Comparison
from layerkeep.curvature.update import analyze_update
from layerkeep.curvature.update_analysis import UpdateAnalysis
from layerkeep.errors import LayerkeepError, LayerkeepWarning
from layerkeep.learning_rates import parameter_groups
from layerkeep.model_folder.loaded import LoadedModel, load_model
from layerkeep.protection.attachment import Handle
from layerkeep.protection.forecast import Forecast
from layerkeep.protection.keeper import Keeper
from layerkeep.schedules import Geometric, Linear, Measured, Step, Uniform

__all__ = [
    "Comparison",
    "Forecast",
    "Geometric",
    "Handle",
    "Keeper",
    "LayerkeepError",
    "LayerkeepWarning",
    "Linear",
    "LoadedModel",
    "Measured",
    "Profile",
    "Step",
    "Uniform",
    "UpdateAnalysis",
    "analyze_update",
    "compare_profiles",
    "load_model",
    "parameter_groups",
    "profile",
]
