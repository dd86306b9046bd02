"""What to tell a user whose batches do not fit the model, or cannot be cut into samples."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from layerkeep.calling.batches import Batch, uncut_shapes
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.out_of_memory import raise_if_out_of_memory
from layerkeep.system.user_text import quoted_listing

SAMPLES_FIRST = (
    "Every tensor must have the samples along its first dimension. Give sequences as [samples, steps, ...], "
    "and transpose them in forward= for a sequence-first model. Give flat values with offsets, as for an "
    "EmbeddingBag, as a list with one tensor for each sample, and join them in forward=. Keep what all "
    "samples share out of the batch."
)


@contextmanager
def explained_misfit() -> Iterator[None]:
    """For a model's first call on the data. If that fails, it is the user's mistake, whatever it raises."""
    try:
        yield
    except LayerkeepError:
        raise
    except (RuntimeError, AssertionError, IndexError, TypeError, ValueError) as error:
        raise_if_out_of_memory(error)
        raise LayerkeepError(
            f"The model fails on this data ({error}). Check that it takes inputs of this kind and size."
        ) from error


def layout_advice(model: nn.Module, batch: Batch) -> str:
    """The likely causes that the model and the batch show, and the remedy."""
    sentences = []
    if shapes := uncut_shapes(batch):
        sentences.append(
            f"The batch's tensors differ in their first dimension, so those of shape "
            f"{', '.join(map(str, shapes[:3]))} could not be cut with the others."
        )
    modules = model.named_modules()
    if names := [name or "the model" for name, part in modules if not getattr(part, "batch_first", True)]:
        sentences.append(f"{quoted_listing(names)}: batch_first=False, so the first dimension is time there.")
    return " ".join([*sentences, SAMPLES_FIRST])
