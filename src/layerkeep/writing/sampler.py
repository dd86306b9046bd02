"""Having a model finish passages, alone or shared among the ranks."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerkeep.calling import noise
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import NotFiniteError
from layerkeep.system.progress import tracked
from layerkeep.writing.decoding import decode
from layerkeep.writing.draw_cache import DrawCache
from layerkeep.writing.passages import Passage

# A model writes longer questions than people do, and a tuning would tell its own from them by length.
_URGE_TO_END = 3.0


def finished(
    model: Any, passages: list[Passage], padding: int, seed: int, batch_size: int, ranks: Ranks
) -> list[Passage]:
    """Every rank gets all of them."""
    waiting = [place for place, passage in enumerate(passages) if not passage.is_finished]
    mine = waiting[ranks.rank :: ranks.size]
    with ranks.together():
        earlier = DrawCache(model, seed)
        for group in tracked(_groups(passages, mine, batch_size), f"Writing {len(waiting)} passages"):
            rows = {place: passages[place] for place in group}
            with earlier.replayed(rows) as draws:
                if not draws:
                    draws += _write(model, rows, padding, seed)
    by_rank = ranks.gather({place: passages[place] for place in mine})
    written = {place: passage for own in by_rank for place, passage in own.items()}
    return [written.get(place, passage) for place, passage in enumerate(passages)]


def _groups(passages: Sequence[Passage], places: list[int], batch_size: int) -> list[list[int]]:
    """Of even sizes. Conversations share their opening, and what is not private can be cached."""
    alike: dict[tuple[bool, bool], list[int]] = {}
    for place in sorted(places, key=lambda place: len(passages[place].tokens)):
        passage = passages[place]
        alike.setdefault((passage.is_private, bool(passage.ends)), []).append(place)
    return [
        part.tolist()
        for each in alike.values()
        for part in np.array_split(each, math.ceil(len(each) / batch_size))
    ]


def _write(model: Any, passages: Mapping[int, Passage], padding: int, seed: int) -> list[list[int]]:
    """Finishes the passages, and gives the tokens that were drawn for each."""
    rows, places = list(passages.values()), np.array(list(passages))
    draws: list[list[int]] = [[] for _ in rows]

    @cache
    def listed(tokens: frozenset[int], device: torch.device) -> Tensor:
        return torch.tensor(sorted(tokens), device=device)

    def choose(running: list[int], logits: Tensor) -> list[int | None]:
        step, temperatures = len(draws[running[0]]), [[rows[at].temperature] for at in running]
        for own, row in zip(logits, (rows[at] for at in running), strict=True):
            if row.handover and row.sentence_ends:
                own[listed(row.sentence_ends, own.device)] += _URGE_TO_END
        cumulative = logits.div_(logits.new_tensor(temperatures)).softmax(-1).cumsum_(-1)
        if not cumulative[:, -1].isfinite().all():
            raise NotFiniteError("The model's logits are NaN or infinite. Load it in bfloat16 or float32.")
        # A passage's numbers depend on its place alone, so batching does not change the text.
        levels = torch.from_numpy(noise.uniform(seed, places[running, None], step)).float()
        drawn = torch.searchsorted(cumulative, levels.to(logits.device) * cumulative[:, -1:])
        chosen: list[int | None] = []
        for at, token in zip(running, drawn[:, 0].tolist(), strict=True):
            draws[at].append(token)
            following = rows[at].extend(token)
            chosen.append(None if rows[at].is_finished else following)
        return chosen

    decode(model, [list(row.tokens) for row in rows], choose, padding, max(row.most_steps for row in rows))
    return draws
