"""Starting, ending and rewinding a Keeper's part in a run, the same under every trainer."""

import math
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from layerkeep import Handle, Keeper, LayerkeepError
from layerkeep.calling.objective import Forward
from layerkeep.protection.state_file import checksum_of
from layerkeep.protection.survey import means_of
from layerkeep.system.distributed import Ranks

# By Keeper and not by callback: a run that was interrupted leaves its handle for the next one to remove.
_HANDLES: WeakKeyDictionary[Keeper, Handle] = WeakKeyDictionary()


def checked_keeper(keeper: object) -> Keeper:
    if not isinstance(keeper, Keeper):
        raise LayerkeepError(
            f"KeeperCallback takes a Keeper, not {type(keeper).__name__}. Pass layerkeep.Keeper(model)."
        )
    return keeper


def start(keeper: Keeper, optimizer: Optimizer) -> None:
    finish(keeper)
    _follow_first_rank(keeper)
    _HANDLES[keeper] = keeper.attach(optimizer)


def meet_every_probe(keeper: Keeper, steps: int) -> None:
    """Within that many steps of the run that has started."""
    keeper._protector.fewest_probes = math.ceil(means_of(keeper).trained_probes / max(1, steps))


def settle(keeper: Keeper) -> None:
    """Before the weights are evaluated or saved."""
    if handle := _HANDLES.get(keeper):
        handle.settle()


def finish(keeper: Keeper, settle: bool = True) -> None:
    if handle := _HANDLES.pop(keeper, None):
        keeper._protector.fewest_probes = 0
        handle.remove(settle=settle)


def finish_after(keeper: Keeper, error: BaseException) -> None:
    if handle := _HANDLES.pop(keeper, None):
        handle.__exit__(type(error), error, error.__traceback__)


def resume(
    keeper: Keeper, state: Mapping[str, Tensor], key: str | None = None, forward: Forward | None = None
) -> None:
    """The trainer has just replaced the weights with those of the checkpoint that holds `state`."""
    finish(keeper, settle=False)
    keeper.resume(state, key=key, forward=forward)


def _follow_first_rank(keeper: Keeper) -> None:
    """DDP gives all ranks the first one's weights. Pulled towards anchors of their own, they would part."""
    ranks = Ranks.current()
    if ranks.size == 1 or keeper.is_sharded:
        return
    state = keeper.state_dict()
    if len(set(ranks.gather(checksum_of(state)))) > 1:
        parcel = [state]
        dist.broadcast_object_list(parcel, src=0)
        keeper.load_state_dict(parcel[0])
