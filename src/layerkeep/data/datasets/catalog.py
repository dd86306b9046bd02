"""The built-in data sets by name, from a local folder or downloaded into the cache.

The cache also holds decoded copies, which spare each run from decoding 60,000 images.
"""

import hashlib
import logging
import os
import tarfile
import zlib
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from layerkeep.data.datasets.dataset import Dataset, pixel_checksum
from layerkeep.data.datasets.pixel_sets import PIXEL_SETS, PixelSet, load_digits
from layerkeep.data.examples import Examples
from layerkeep.system.errors import LayerkeepError, unknown_choice
from layerkeep.system.files import atomic_write, cache_folder

DATASET_NAMES = (*PIXEL_SETS, "digits")
_SPLITS = ("train", "test")
_log = logging.getLogger(__name__)


def load_dataset(name: str, data_dir: str | os.PathLike[str] | None = None) -> Dataset:
    """Load from `data_dir` or else `$LAYERKEEP_DATA`. Only if neither is given is anything downloaded."""
    if name == "digits":
        return load_digits()
    if name not in PIXEL_SETS:
        raise unknown_choice("data set", name, DATASET_NAMES)
    source = PIXEL_SETS[name]
    folder = data_dir or os.environ.get("LAYERKEEP_DATA")
    files = (
        _local_files(name, source, Path(folder).expanduser()) if folder else _downloaded_files(name, source)
    )
    # Changing any of the files changes the name of their decoded copy.
    identity = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    decoded = cache_folder() / "decoded" / f"{name}-{key}.safetensors"
    if not (splits := _read_decoded(decoded)):
        splits = [_decode(name, source, files, split) for split in _SPLITS]
        _write_decoded(decoded, splits)
    mean, std = (tuple(255 * value for value in values) for values in (source.mean, source.std))
    return Dataset(name, splits[0], splits[1], source.classes, mean, std)


def _local_files(name: str, source: PixelSet, folder: Path) -> list[Path]:
    files = source.find_files(folder / name) or source.find_files(folder)
    if not files:
        raise LayerkeepError(
            f"Found no complete copy of {name} in {folder / name} or {folder}. It needs {source.layout}. "
            "Give the right folder with --data-dir or $LAYERKEEP_DATA, or give neither to download it."
        )
    return files


def _downloaded_files(name: str, source: PixelSet) -> list[Path]:
    folder = cache_folder() / "downloads" / name
    if files := source.find_files(folder):
        return files
    import pooch  # Only a download needs its HTTP client.

    for url, md5 in source.md5_by_url.items():
        try:
            pooch.retrieve(url, f"md5:{md5}", fname=url.rpartition("/")[2], path=folder)
        except (OSError, ValueError) as error:
            raise LayerkeepError(
                f"Could not download {name} from {url} ({error}). Try again, or put the files "
                f"({source.layout}) into DIR/{name} and give DIR with --data-dir or $LAYERKEEP_DATA."
            ) from error
    return source.find_files(folder)


def _decode(name: str, source: PixelSet, files: list[Path], split: str) -> Examples:
    try:
        examples = source.decode(files, split)
        shape, labels = tuple(examples.inputs.shape[1:]), examples.required_labels()
        if shape != source.image_shape:
            raise ValueError(f"the images have the shape {shape}, not {source.image_shape}")
        if examples.count != len(labels):
            raise ValueError(f"there are {examples.count} images and {len(labels)} labels")
        if labels.unique().tolist() != list(range(source.classes)):
            raise ValueError(f"the labels of a split are not the numbers from 0 to {source.classes - 1}")
    except (OSError, EOFError, ValueError, KeyError, TypeError, tarfile.TarError, zlib.error) as error:
        raise LayerkeepError(
            f"Could not read {name} in {files[0].parent} ({error}). "
            f"Replace or delete the damaged files; it needs {source.layout}."
        ) from error
    return examples


def _read_decoded(path: Path) -> list[Examples]:
    """The splits, or nothing if the copy is missing or damaged."""
    try:
        with safe_open(path, "pt") as file:
            splits = [
                Examples("array", file.get_tensor(f"{split}.pixels"), file.get_tensor(f"{split}.labels"))
                for split in _SPLITS
            ]
            return splits if pixel_checksum(*splits) == (file.metadata() or {}).get("checksum") else []
    except (OSError, SafetensorError):
        return []


def _write_decoded(path: Path, splits: list[Examples]) -> None:
    """A cache that cannot be written costs only time, so that is no error."""
    tensors: dict[str, Tensor] = {}
    for name, split in zip(_SPLITS, splits, strict=True):
        tensors |= {f"{name}.pixels": split.inputs, f"{name}.labels": split.required_labels()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary:
            save_file(tensors, temporary, metadata={"checksum": pixel_checksum(*splits)})
    except (OSError, SafetensorError) as error:
        _log.info("The decoded images were not cached (%s). LAYERKEEP_CACHE names another folder.", error)
