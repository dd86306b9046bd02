"""Cut a module tree into units: repeated blocks, heads, and the single modules between them.

The rules read structure (which modules repeat, which hold weight matrices) and a few customary
names. They look at frozen parameters too, so freezing or adding an adapter never moves a cut.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from layerkeep.adapters.names import WRAPPED

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_BLOCK_CLASS = re.compile(r"(Block|Layer|Bottleneck|Residual)(V?\d*)$")
_HEAD_NAME = re.compile(r"(^|_)(heads?|classifiers?)(\d*$|_)|^(cls|score|qa_outputs)$")
_SIDE_BRANCH = re.compile(r"adapter|lora|expert|prompt")


@dataclass(eq=False)
class Node:
    """A module that holds parameters, itself or below."""

    path: str
    module: nn.Module
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    own: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_container(self) -> bool:
        return isinstance(self.module, _CONTAINERS)

    @property
    def is_choice(self) -> bool:
        """Whether it only lists modules, and leaves it to its parent which of them run."""
        return isinstance(self.module, nn.ModuleList | nn.ModuleDict)

    @property
    def is_named_head(self) -> bool:
        return bool(_HEAD_NAME.search(self.name))

    @property
    def is_atom(self) -> bool:
        """Whether it acts as one operation, though adapters or parametrizations give it children."""
        wraps = any(child.name in (*WRAPPED, "parametrizations") for child in self.children)
        return wraps or not self.children or isinstance(self.module, nn.MultiheadAttention)

    @property
    def kind(self) -> object:
        """What two modules share if one repeats the other."""
        if type(self.module) in _CONTAINERS:
            return (type(self.module), *(child.kind for child in self.children))
        return type(self.module)

    @property
    def matrices(self) -> int:
        """How many operations with a weight matrix or kernel it holds, side branches aside."""
        if self.is_atom:
            is_norm = "Norm" in type(self.module).__name__
            return int(not is_norm and any(parameter.ndim > 1 for parameter in self.module.parameters()))
        return sum(child.matrices for child in self.children if not _SIDE_BRANCH.search(child.name))

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def parameters(self) -> list[str]:
        return [name for node in self.walk() for name in node.own]


@dataclass(eq=False)
class Unit:
    """Parameters that stay together at the granularity "block"."""

    name: str
    parameters: list[str]
    node: Node | None = None  # None for a loose parameter, such as a class token
    is_block: bool = False
    is_head: bool = False

    @property
    def matrices(self) -> int:
        return self.node.matrices if self.node else 0


def build_tree(modules: Mapping[str, nn.Module], parameters: Mapping[str, Tensor]) -> Node:
    nodes = {"": Node("", modules[""])}

    def node_at(path: str) -> Node:
        if path not in nodes:
            parent = node_at(path.rpartition(".")[0])
            if path not in modules:
                return parent
            nodes[path] = Node(path, modules[path], parent)
            parent.children.append(nodes[path])
        return nodes[path]

    for name in parameters:
        node_at(name.rpartition(".")[0]).own.append(name)
    return nodes[""]


def find_units(root: Node) -> list[Unit]:
    """The units in order of registration, with the heads that their names give away marked."""
    if root.is_atom:
        return [Unit(type(root.module).__name__.lower(), root.parameters(), root)]
    repeats = Counter(node.kind for node in _trunk(root) if node.matrices > 1)

    def cut(node: Node) -> Iterator[Unit]:
        yield from (Unit(name, [name]) for name in node.own)
        has_several_heads = sum(child.is_named_head for child in node.children) > 1
        for child in node.children:
            is_head = child.is_named_head
            if is_head and _holds_alternatives(child):
                yield from cut_heads(child)
            elif child.is_atom or (child.matrices <= 1 and not child.is_container):
                yield Unit(child.path, child.parameters(), child, is_head=is_head)
            elif is_head and (has_several_heads or not child.is_container) and not _holds_stack(child):
                yield Unit(child.path, child.parameters(), child, is_head=True)
            elif _is_block(child, repeats):
                yield Unit(child.path, child.parameters(), child, is_block=True)
            elif child.matrices <= 1 and isinstance(child.module, nn.Sequential):
                yield Unit(child.path, child.parameters(), child, is_head=is_head)
            else:
                yield from cut(child)

    def cut_heads(node: Node) -> Iterator[Unit]:
        yield from (Unit(name, [name]) for name in node.own)
        for child in node.children:
            if not node.is_choice and _holds_alternatives(child):
                yield from cut_heads(child)
            else:
                yield Unit(child.path, child.parameters(), child, is_head=child.matrices > 0)

    return list(cut(root))


def stage_of(block: Node) -> str:
    """The path of the run of blocks that `block` belongs to, with that run's own downsampling."""
    stack = block.parent
    if stack is None or stack.parent is None or not stack.is_container:
        return block.path
    owner = stack.parent
    if not owner.is_container and owner.parent and owner.parent.is_container and _is_stage(owner):
        return owner.path
    return stack.path


def _trunk(node: Node) -> Iterator[Node]:
    """All but the heads: a head that looks like the body, or like another head, repeats no block."""
    yield node
    for child in node.children:
        if not child.is_named_head:
            yield from _trunk(child)


def _holds_alternatives(node: Node) -> bool:
    return not node.is_atom and (node.is_choice or any(child.is_choice for child in node.children))


def _is_stack(node: Node) -> bool:
    """Whether it is a container of blocks that are all of one kind."""
    if not node.is_container or _SIDE_BRANCH.search(node.name):
        return False
    return len({child.kind for child in node.children if child.matrices > 1}) == 1


def _holds_stack(node: Node) -> bool:
    return any(_is_stack(below) and len(below.children) > 1 for below in node.walk())


def _is_stage(node: Node) -> bool:
    """Whether it is nothing but blocks and at most one projection."""
    stacked = sum(child.matrices for child in node.children if _is_stack(child))
    return _is_stack(node) or (stacked > 0 and node.matrices - stacked <= 1)


def _is_block(node: Node, repeats: Counter[object]) -> bool:
    if node.matrices <= 1 or node.parent is None or _is_stage(node) or node.is_choice:
        return False
    if isinstance(node.parent.module, nn.ModuleList):
        return True
    if _holds_stack(node):
        return False
    siblings = Counter(
        child.kind for child in node.parent.children if child.matrices > 1 and not child.is_named_head
    )
    if type(node.module) is nn.Sequential:
        return siblings[node.kind] > 1
    if repeats[node.kind] > 1 or _BLOCK_CLASS.search(type(node.module).__name__):
        return True
    if len(node.parent.children) == 1 and node.parent.parent and node.parent.parent.is_container:
        return node.parent.is_container  # a stage of one block
    return max(siblings.values(), default=0) > 1  # the odd one out in a row of blocks, as in Inception
