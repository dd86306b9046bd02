"""CSV, Excel, JSON and Parquet files, and data sets on the Hugging Face Hub, as shards of a table."""

import contextlib
import functools
import gzip
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute, parquet

from layerkeep.data.readers.columns import Columns, column_key
from layerkeep.data.readers.delimited import read_delimited
from layerkeep.data.readers.headers import Row
from layerkeep.data.readers.hub_sets import hub_split
from layerkeep.data.readers.json_files import json_records
from layerkeep.data.readers.text_files import check_unpacked, is_gzipped
from layerkeep.data.readers.workbooks import WORKBOOK_ENDINGS, computed, read_workbook
from layerkeep.system.errors import LayerkeepError

TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", *WORKBOOK_ENDINGS)
# Too many other files end like these to take one in a folder for data.
LOOSE_ENDINGS = (".txt", ".json")
MAX_ROWS = 20_000_000
_BATCH_ROWS = 32
_BATCH_BYTES = 256 << 20

Rows = Iterator[tuple[int, list[Any]]]


@dataclass(frozen=True)
class Shard:
    """A table, or one of the files that make it up."""

    name: str
    folder: Path | None
    """Where its relative paths start."""
    columns: list[str]
    rows: Callable[[list[int]], Rows]
    """Each row's number, with its cells in the columns at the given positions."""
    typed: bool = True
    class_names: Mapping[str, list[str]] = field(default_factory=dict)


def table_ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


@contextlib.contextmanager
def open_shard(path: Path, columns: Columns) -> Iterator[Shard]:
    if table_ending(path) == ".parquet":
        with contextlib.ExitStack() as stack:
            yield _parquet(path, stack)
    elif table_ending(path) in (".jsonl", ".ndjson", ".json"):
        yield _json(path, columns)
    else:
        read = read_workbook if table_ending(path) in WORKBOOK_ENDINGS else read_delimited
        header, body = read(path, columns)
        yield Shard(str(path), path.parent, header, partial(_cells_at, body), typed=False)


def _cells_at(body: list[Row], places: list[int]) -> Rows:
    for number, cells in body:
        yield number, [computed(cells[place]) if place < len(cells) else "" for place in places]


def _arrow_shard(
    name: str, folder: Path | None, schema: Any, batches: Callable[[list[str]], Iterable[Any]]
) -> Shard:
    """`batches` gives the named columns a few rows at a time, so that images never fill the memory."""

    def rows(places: list[int]) -> Rows:
        names = [schema.names[place] for place in places]
        records = (record for batch in batches(names) for record in batch.to_pylist())
        for number, record in enumerate(records, start=1):
            yield number, [record[name] for name in names]

    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {
        column: feature["names"]
        for column, feature in described.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }
    return Shard(name, folder, schema.names, rows, class_names=class_names)


def _parquet(path: Path, stack: contextlib.ExitStack) -> Shard:
    source: Any = path
    if is_gzipped(path):
        source = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with gzip.open(path) as packed:
            while piece := packed.read(1 << 24):
                check_unpacked(path, source.tell() + len(piece))
                source.write(piece)
    # These settings read a page at a time, and not a row group, which may be the whole file.
    file = stack.enter_context(parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False))
    if file.metadata.num_rows > MAX_ROWS:
        raise LayerkeepError(f"{path} has more than {MAX_ROWS:,} rows. Split it into shards.")
    return _arrow_shard(
        str(path), path.parent, file.schema_arrow, partial(_checked_batches, path, source, file)
    )


def _checked_batches(path: Path, source: Any, file: Any, names: list[str]) -> Any:
    """A value that is stored once may fill a million rows, so only unpacking them all tells their size."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
    chunks = [each for each in chunks if {each.path_in_schema, each.path_in_schema.split(".")[0]} & {*names}]
    check_unpacked(path, sum(max(each.total_uncompressed_size, 8 * each.num_values) for each in chunks))
    _check_lists(path, source, file, chunks)
    # No value is larger than the chunk that it lies in.
    rows = max(1, _BATCH_BYTES // max([1, *(each.total_uncompressed_size for each in chunks)]))
    batches = partial(file.iter_batches, columns=names, use_threads=False)
    # A list's `values` may be those of a whole row group, so here only categories are looked into.
    columns = (column for batch in batches(min(rows, 65_536)) for column in batch.columns)
    sizes = (
        _unpacked_size(each) if isinstance(each, pa.DictionaryArray) else each.nbytes for each in columns
    )
    for size in itertools.accumulate(sizes):
        check_unpacked(path, size)
    return batches(_BATCH_ROWS)


def _check_lists(path: Path, source: Any, file: Any, chunks: list[Any]) -> None:
    """One row's list may repeat a value a million times, so lists are measured while they are packed."""
    in_lists = {leaf.path: leaf for leaf in file.schema if leaf.max_repetition_level}
    chunks = [each for each in chunks if each.path_in_schema in in_lists]
    check_unpacked(path, sum(each.num_values * in_lists[each.path_in_schema].length for each in chunks))
    leaves = {each.path_in_schema for each in chunks if each.physical_type == "BYTE_ARRAY"}
    # pyarrow cannot read these encodings as categories.
    leaves -= {each.path_in_schema for each in chunks if "DELTA" in "".join(each.encodings)}
    if not leaves:
        return
    packed, size = parquet.ParquetFile(source, read_dictionary=sorted(leaves)), 0
    for group in range(packed.num_row_groups):
        for column in packed.read_row_group(group, sorted(leaves), use_threads=False).columns:
            size += sum(map(_unpacked_size, column.chunks))
        check_unpacked(path, size)


def _unpacked_size(values: Any) -> int:
    """Categories come as numbers, which stand for their texts."""
    if isinstance(values, pa.DictionaryArray):
        lengths = compute.binary_length(values.dictionary).take(values.indices)
        return int(compute.sum(lengths, min_count=0).as_py())
    if isinstance(values, pa.ExtensionArray):
        return _unpacked_size(values.storage)
    if isinstance(values, pa.StructArray):
        return sum(map(_unpacked_size, values.flatten()))
    return _unpacked_size(values.values) if hasattr(values, "values") else int(values.nbytes)


def _json(path: Path, columns: Columns) -> Shard:
    records = partial(json_records, path, columns, may_be_wrapped=table_ending(path) == ".json")
    first = [record for _, record in itertools.islice(records(), 100)]
    if not first:
        raise LayerkeepError(f"{path} holds no samples. Give data with at least one.")
    key_of, names = functools.cache(column_key), list(first[0])
    known, later = set(map(key_of, names)), {key_of(name): name for name in itertools.chain(*first[1:])}
    names += [name for key, name in later.items() if key not in known]

    def rows(places: list[int]) -> Rows:
        wanted = [names[place] for place in places]
        for number, record in records():
            if any(value not in (None, "") for value in record.values()):  # a converted blank row
                respelled = {key_of(name): value for name, value in record.items()}
                yield number, [record.get(name, respelled.get(key_of(name))) for name in wanted]

    return Shard(str(path), path.parent, names, rows)


def hub_shard(source: str, split: str) -> Shard | None:
    """None if there is no `split` beside the one that `source` stands for."""
    if (found := hub_split(source, split)) is None:
        return None
    name, rows = found[0], found[1].with_format("arrow")  # leaves the images encoded
    return _arrow_shard(
        name,
        None,
        rows.features.arrow_schema,
        lambda names: rows.select_columns(names).iter(_BATCH_ROWS),
    )
