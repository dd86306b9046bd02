"""The partition of a model's trainable parameters into layers, shallow to deep."""

from layerkeep.layers.partition import GRANULARITIES as GRANULARITIES
from layerkeep.layers.partition import Layer as Layer
from layerkeep.layers.partition import LayerSpec as LayerSpec
from layerkeep.layers.partition import extend_layers as extend_layers
from layerkeep.layers.partition import find_layers as find_layers
