"""How many copies of a tiny Llama's weights are in memory while it runs."""

import gc
import itertools
from contextlib import contextmanager

import tiny_language_models as tiny
import torch

LAYERS = 2
_SHAPE = (16, 56)  # of down_proj, and of nothing else


def llama():
    return tiny.llama(num_hidden_layers=LAYERS, intermediate_size=_SHAPE[1]).bfloat16()


def copies_alive():
    plain = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    sizes = {each.data_ptr(): each.nbytes for each in plain if each.shape == _SHAPE and not each.is_meta}
    return sum(sizes.values()) / (LAYERS * 2 * _SHAPE[0] * _SHAPE[1])


@contextmanager
def counting_copies():
    """Gives a list, which gets the count of the weights made in the block at every fourth forward pass."""
    counts, calls = [], itertools.count()

    def count(module, _inputs):
        if type(module).__name__ == "LlamaModel" and next(calls) % 4 == 0:
            gc.collect()
            counts.append(copies_alive())

    gc.freeze()  # what is there already is not searched
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield counts
