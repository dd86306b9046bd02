"""Put units in execution order and group them into a stem, a trunk and heads."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from layerkeep.layers.structure import Unit

T = TypeVar("T")

_EMBEDDING_NAME = re.compile(r"emb|token|pos")
_DEEPEST_STEM = 3  # convolutions, as in ResNet-D


def in_order(items: Sequence[T], names: Callable[[T], Sequence[str]], ranks: Mapping[str, int]) -> list[T]:
    """Sort by first use. An item that never runs stays behind the one registered before it."""
    keys, previous = [], -1
    for item in items:
        previous = min((ranks[name] for name in names(item) if name in ranks), default=previous)
        keys.append(previous)
    return [items[index] for index in sorted(range(len(items)), key=keys.__getitem__)]


def group_units(units: list[Unit], ranks: Mapping[str, int]) -> list[list[Unit]]:
    """Groups, shallow to deep and heads last. The first unit of each gives it its name and role."""
    ordered = in_order(units, lambda unit: unit.parameters, ranks)
    _mark_heads(ordered, ranks)
    ordered.sort(key=lambda unit: unit.is_head and not _runs(unit, ranks))
    stem = _stem(ordered)
    groups = [_name_stem(stem, any(unit.is_block for unit in units))] if stem else []
    for unit in ordered:
        if unit in stem:
            continue
        if unit.matrices or unit.is_head or not groups:
            groups.append([unit])
        else:  # a normalisation or a scale belongs to what it follows
            groups[-1].append(unit)
    # Registration orders the heads, so that it does not matter which of them ran.
    heads = sorted((group for group in groups if group[0].is_head), key=lambda group: units.index(group[0]))
    return [group for group in groups if not group[0].is_head] + heads


def _mark_heads(ordered: list[Unit], ranks: Mapping[str, int]) -> None:
    """Walk back from the output for as long as units do not feed one another."""
    weighted = [unit for unit in ordered if unit.matrices]
    last: Unit | None = None
    for index in reversed(range(len(weighted))):
        unit = weighted[index]
        if not _runs(unit, ranks):
            unit.is_head |= not unit.is_block
        elif last is None and not unit.is_block:
            unit.is_head, last = True, unit
        elif last is not None and _is_beside(unit, last):
            unit.is_head = True
        else:
            # A name such as `conv_head` does not make a head of what feeds the real one.
            for earlier in weighted[: index + 1]:
                earlier.is_head &= not _runs(earlier, ranks)
            break
    choice = last.node.parent if last and last.node else None
    for unit in ordered:
        if choice and choice.is_choice and unit.node in choice.children and not _runs(unit, ranks):
            unit.is_head = True
        unit.is_head &= unit.matrices > 0


def _runs(unit: Unit, ranks: Mapping[str, int]) -> bool:
    return any(name in ranks for name in unit.parameters)


def _is_beside(unit: Unit, head: Unit) -> bool:
    """Whether `unit` reads the same features as `head`, rather than feeding it."""
    if unit.node is None or head.node is None:
        return False
    one, other = unit.node.module, head.node.module
    if isinstance(one, nn.Linear) and isinstance(other, nn.Linear):
        same_input = one.in_features == other.in_features
        return same_input and (unit.is_head or one.out_features != other.in_features)
    return unit.is_head and unit.node.parent is head.node.parent and unit.node.kind == head.node.kind


def _is_embedding(unit: Unit) -> bool:
    if unit.node is None:
        return bool(_EMBEDDING_NAME.search(unit.name.rpartition(".")[2]))
    return any(isinstance(node.module, nn.Embedding) for node in unit.node.walk())


def _stem(ordered: list[Unit]) -> list[Unit]:
    """All that comes before the first block; without blocks, the embeddings or the first operation."""
    end = next((i for i, unit in enumerate(ordered) if unit.is_block or unit.is_head), len(ordered))
    leading = ordered[:end]
    operations = [unit for unit in leading if unit.matrices and not _is_embedding(unit)]
    before_block = end < len(ordered) and ordered[end].is_block
    if operations and not (before_block and len(operations) <= _DEEPEST_STEM):
        start = leading.index(operations[0])
        kept = 0 if any(unit.matrices for unit in leading[:start]) else 1
        if len(operations) > kept:
            leading = leading[: leading.index(operations[kept])]
    if not any(unit.matrices for unit in leading) and end < len(ordered) and leading:
        leading = ordered[: end + 1]  # a leading normalisation alone is no layer
    return leading


def _name_stem(stem: list[Unit], has_blocks: bool) -> list[Unit]:
    weighted = [unit for unit in stem if unit.matrices]
    lead = weighted[0] if weighted else stem[0]
    modules = [unit for unit in stem if unit.node]
    if len(weighted) > 1 and all(map(_is_embedding, weighted)):
        return [Unit("embeddings", []), *stem]
    if has_blocks and len(modules) > 1 and not lead.is_block:
        return [Unit("stem", []), *stem]
    return [lead, *(unit for unit in stem if unit is not lead)]
