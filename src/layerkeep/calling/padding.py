"""Running texts of unlike length together, padded only to the longest, since each pass reads all weights."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from torch.nn.utils.rnn import pad_sequence

from layerkeep.calling.batches import Batch, join, signature
from layerkeep.calling.prediction import IGNORED_LABEL

PASSAGE_KEYS = ("input_ids", "attention_mask", "labels")
SCORED = "scored"
"""The key of a mask over the decoder's positions, in a batch whose answers the model wrote itself."""

_BY_MASK = {"attention_mask": ("input_ids", "token_type_ids"), SCORED: ("decoder_input_ids",)}


def is_passage(batch: Batch, likelihood: str | None) -> bool:
    return likelihood == "causal-lm" and isinstance(batch, Mapping) and batch.keys() == set(PASSAGE_KEYS)


def padded_keys(sample: Batch, likelihood: str | None) -> dict[str, str]:
    """Those whose padding may change without changing what is scored, each with the key of its mask."""
    if is_passage(sample, likelihood):
        return dict.fromkeys(PASSAGE_KEYS, "attention_mask")
    if not isinstance(sample, Mapping) or not (SCORED in sample or likelihood == "cosine"):
        return {}
    return {
        key: mask
        for mask, keys in _BY_MASK.items()
        if mask in sample and keys[0] in sample
        for key in (mask, *keys)
        if key in sample
    }


def signature_without_lengths(sample: Batch, keys: Mapping[str, str]) -> Hashable:
    return signature({key: value[:, :0] if key in keys else value for key, value in sample.items()})


def joined(samples: Sequence[Batch], keys: Mapping[str, str]) -> Batch:
    """One batch from samples on the host that are equal in `signature_without_lengths`."""

    def end(sample: Batch, mask: str) -> int:
        return int(np.flatnonzero(sample[mask][0].numpy()).max(initial=0)) + 1

    batch = join(
        [{key: value[:, :0] if key in keys else value for key, value in each.items()} for each in samples]
    )
    rows = {key: [each[key][0, : end(each, mask)] for each in samples] for key, mask in keys.items()}
    return batch | {
        key: pad_sequence(own, True, IGNORED_LABEL if key == "labels" else 0) for key, own in rows.items()
    }
