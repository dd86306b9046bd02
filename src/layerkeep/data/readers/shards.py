"""The tables that a source names: a file, a folder or pattern of shards, or a data set on the Hub."""

from collections.abc import Iterator
from pathlib import Path

from layerkeep.data.readers import folders, sources
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.hub_sets import is_hub_name
from layerkeep.data.readers.table_files import (
    LOOSE_ENDINGS,
    TABLE_ENDINGS,
    Shard,
    hub_shard,
    open_shard,
    table_ending,
)
from layerkeep.system.errors import LayerkeepError


def tables_of(source: str, remedy: str) -> list[Path] | Shard:
    """Those of the training split, as files, or as the one table from the Hub."""
    path = sources.local_path(source)
    if path.is_dir():
        return folders.split_tables(path, "train") or folders.shards(folders.tables_in(path))
    if files := [path] if path.exists() else sources.matching_files(source):
        for file in files:
            if table_ending(file) not in TABLE_ENDINGS + LOOSE_ENDINGS:
                raise LayerkeepError(f"{file} is not a CSV, TSV, Excel, JSON or Parquet file. {remedy}")
        return files
    is_on_hub = is_hub_name(source) and table_ending(path) not in sources.FILE_ENDINGS
    if not is_on_hub or (table := hub_shard(source, "train")) is None:
        raise LayerkeepError(f"There is no file or folder {source!r}. {remedy}")
    return table


def shards_of(source: str, columns: Columns, remedy: str) -> Iterator[Shard]:
    found = tables_of(source, remedy)
    if isinstance(found, Shard):
        yield found
        return
    for file in found:
        with open_shard(file, columns) as table:
            yield table
