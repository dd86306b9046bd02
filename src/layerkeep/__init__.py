"""Teach a trained PyTorch model new things while it keeps what it knew."""

from layerkeep.errors import LayerkeepError, LayerkeepWarning
from layerkeep.protection.attachment import Handle
from layerkeep.protection.forecast import Forecast
from layerkeep.protection.keeper import Keeper
from layerkeep.schedules import Geometric, Linear, Measured, Step, Uniform

__all__ = [
    "Forecast",
    "Geometric",
    "Handle",
    "Keeper",
    "LayerkeepError",
    "LayerkeepWarning",
    "Linear",
    "Measured",
    "Step",
    "Uniform",
]
