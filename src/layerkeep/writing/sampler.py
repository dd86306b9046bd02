"""Having a model finish passages, alone or shared among the ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from layerkeep.calling import noise
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import NotFiniteError
from layerkeep.writing.passages import Passage

# A model writes longer questions than people do, and a tuning would tell its own from them by length.
_URGE_TO_END = 3.0


def input_device(model: Any) -> torch.device:
    """Offloaded embeddings fetch their inputs themselves."""
    weight: Tensor = model.get_input_embeddings().weight
    return torch.device("cpu") if weight.is_meta else weight.device


def finished(
    model: Any,
    passages: list[Passage],
    padding: int,
    seed: int,
    batch_size: int,
    progress: bool,
    ranks: Ranks,
) -> list[Passage]:
    """Every rank gets all of them."""
    waiting = [place for place, passage in enumerate(passages) if not passage.is_finished]
    mine = sorted(waiting[ranks.rank :: ranks.size], key=lambda place: len(passages[place].tokens))
    groups = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    console = Console(stderr=True)
    is_shown = progress and ranks.rank == 0 and console.is_terminal
    with ranks.together():
        for group in track(groups, "Sampling text", console=console, transient=True, disable=not is_shown):
            _write(model, {place: passages[place] for place in group}, padding, seed)
    by_rank = ranks.gather({place: passages[place] for place in mine})
    written = {place: passage for own in by_rank for place, passage in own.items()}
    return [written.get(place, passage) for place, passage in enumerate(passages)]


def _write(model: Any, passages: Mapping[int, Passage], padding: int, seed: int) -> None:
    """Finish the passages. Transformers runs the model and its cache, and every token is chosen here."""
    from transformers import GenerationConfig

    rows: Sequence[Passage] = list(passages.values())
    width, places = max(len(row.tokens) for row in rows), np.array(list(passages))
    device = input_device(model)
    tokens = torch.tensor([[padding] * (width - len(row.tokens)) + row.tokens for row in rows], device=device)
    mask = torch.tensor(
        [[0] * (width - len(row.tokens)) + [1] * len(row.tokens) for row in rows], device=device
    )
    temperatures = torch.tensor([[row.temperature] for row in rows])

    def choose(written: Tensor, logits: Tensor) -> Tensor:
        logits = logits.float()
        if asking := [place for place, row in enumerate(rows) if row.handover and row.sentence_ends]:
            ends = torch.tensor(sorted(rows[asking[0]].sentence_ends or ()))
            logits[torch.tensor(asking)[:, None], ends] += _URGE_TO_END
        cumulative = (logits / temperatures.to(logits.device)).softmax(-1).cumsum_(-1)
        if not cumulative[:, -1].isfinite().all():
            raise NotFiniteError("The model's logits are NaN or infinite. Load it in bfloat16 or float32.")
        # A passage's numbers depend on its place alone, so batching does not change the text.
        levels = torch.from_numpy(noise.uniform(seed, places[:, None], written.shape[1] - width)).float()
        drawn = torch.searchsorted(cumulative, levels.to(logits.device) * cumulative[:, -1:])
        chosen = [row.extend(token) for row, token in zip(rows, drawn[:, 0].tolist(), strict=True)]
        return logits.fill_(-torch.inf).scatter_(1, drawn.new_tensor(chosen).unsqueeze(1), 0)

    def is_finished(written: Tensor, _scores: Tensor) -> Tensor:
        return torch.tensor([row.is_finished for row in rows], device=written.device)

    # The model's own configuration would add its penalties, beams and stops to any that is passed.
    owner = model.get_base_model() if hasattr(model, "get_base_model") else model
    steps = max(row.most_steps for row in rows)
    stock, owner.generation_config = owner.generation_config, GenerationConfig(pad_token_id=padding)
    try:
        model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=steps,
            use_cache=True,
            synced_gpus=False,
            logits_processor=[choose],
            stopping_criteria=[is_finished],
        )
    finally:
        owner.generation_config = stock
