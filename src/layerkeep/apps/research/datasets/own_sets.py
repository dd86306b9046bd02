"""A user's own data as the data set of a recipe. Each source is a domain, and classes match by name."""

import zlib
from collections.abc import Sequence

import torch

from layerkeep.data.datasets.dataset import Dataset
from layerkeep.data.examples import Examples
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.sources import read_examples, read_test_split
from layerkeep.system.errors import LayerkeepError


def load_own(sources: Sequence[str], input_column: str | None, label_column: str | None) -> Dataset:
    splits = [_splits(source, input_column, label_column) for source in sources]
    title, kinds = ", ".join(sources), {split.kind for pair in splits for split in pair}
    if kinds not in ({"image"}, {"text"}):
        raise LayerkeepError(
            f"A recipe takes either images or texts, and {title} holds {' and '.join(sorted(kinds))} data. "
            "Give data of one kind, with any arrays as images of bytes (uint8)."
        )
    numbers: dict[str, int] = {}
    for own, _ in splits:
        for _, name in sorted(set(zip(own.required_labels().tolist(), own.named_labels(), strict=True))):
            numbers.setdefault(name, len(numbers))
    train, test = (_joined(parts, numbers) for parts in zip(*splits, strict=True))
    # This decodes every input, so a bad one is also met before any training.
    checksum = 0
    for split in (train, test):
        for value in map(split.read, range(split.count)):
            checksum = zlib.crc32(value.encode() if isinstance(value, str) else value.tobytes(), checksum)
    domains = tuple(sources) if len(sources) > 1 else ()
    return Dataset(title, train, test, len(numbers), domains=domains, inputs_checksum=checksum)


def _splits(source: str, input_column: str | None, label_column: str | None) -> tuple[Examples, Examples]:
    try:
        examples = read_examples(source, None, input_column, label_column)
        tested = read_test_split(source, Columns(input_column, label_column))
        train, test = (examples, tested) if tested else examples.split()
        odd = set(train.named_labels()) ^ set(test.named_labels())
    except LayerkeepError as error:
        # The readers' remedies name the flags of the other commands.
        message = str(error).replace("--input-column", "data.input_column")
        raise LayerkeepError(message.replace("--label-column", "data.label_column")) from error
    if odd:
        raise LayerkeepError(
            f"The class {min(odd)!r} of {source} lacks training or test samples. Add some, or remove it."
        )
    return train, test


def _joined(parts: Sequence[Examples], numbers: dict[str, int]) -> Examples:
    return Examples(
        parts[0].kind,
        [value for part in parts for value in part.inputs],
        torch.tensor([numbers[name] for part in parts for name in part.named_labels()]),
        places=[part.place(row) for part in parts for row in range(part.count)],
        domains=torch.tensor([domain for domain, part in enumerate(parts) for _ in range(part.count)]),
    )
