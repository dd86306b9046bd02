"""An .npz file of inputs and labels. Nothing in it is unpickled."""

import math
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy

from layerkeep.data.examples import Examples
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.image_files import Spool, SpooledImage, check_size
from layerkeep.data.readers.labels import class_list, labels_of
from layerkeep.data.readers.text_files import check_unpacked, plain_text
from layerkeep.system.errors import LayerkeepError


def read_arrays(path: Path, columns: Columns, split: str) -> Examples | None:
    """None if the file lacks a `split` other than the training one."""
    with zipfile.ZipFile(path) as archive:
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        keys = list(arrays)
        # Keras names its arrays x_train, y_train, x_test and y_test.
        own = [key for key in keys if key.lower().endswith(f"_{split}")]
        if own and not (columns.input or columns.label):
            keys, names = own, [key.rpartition("_")[0] for key in own]
        elif split == "train":
            names = keys
        else:
            return None
        (input_place, *more), label_place = columns.choose(names, str(path))
        if more:
            raise LayerkeepError(f"The arrays of {path} cannot be joined. Name one with --input-column.")
        inputs = _inputs(arrays, keys[input_place], str(path))
        if label_place is None:
            return inputs
        labels = arrays[keys[label_place]]
    if labels.shape[:1] != (inputs.count,):
        raise LayerkeepError(
            f"{path} has {inputs.count} inputs and labels of the shape {labels.shape}. Give one label each."
        )
    if labels.shape[1:] == (1,) and labels.dtype.kind != "f":
        labels = labels[:, 0]
    return replace(inputs, **labels_of(labels.tolist(), inputs.place, class_list(path.parent))._asdict())


def _inputs(arrays: Any, key: str, file: str) -> Examples:
    with arrays.zip.open(f"{key}.npy") as member:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        )
        shape, by_column, dtype = read_header(member)
        if not shape:
            raise LayerkeepError(f"{key!r} in {file} is one value. Name the inputs with --input-column.")
        if dtype == np.uint8 and (sides := _image_sides(shape[1:])):
            check_size(sides[1], sides[0], f"{file}, row 1")
            spool, images, size = Spool(), [], math.prod(shape[1:])
            # An array that is stored by column cannot be read an image at a time.
            whole = arrays[key] if by_column else None
            for index in range(shape[0]):
                pixels = member.read(size) if whole is None else whole[index].tobytes()
                if len(pixels) < size:
                    raise EOFError(f"it ends within row {index + 1}")
                images.append(_spooled(spool, np.frombuffer(pixels, np.uint8).reshape(shape[1:])))
            return Examples("image", images, places=row_places(file, len(images)))
    values = arrays[key]
    places = row_places(file, len(values))
    if dtype.kind in "US" and values.ndim == 1:
        texts = [text.decode() if isinstance(text, bytes) else text for text in values.tolist()]
        return Examples("text", list(map(plain_text, texts, places)), places=places)
    tensor = torch.from_numpy(values)
    return Examples("array", tensor.float() if tensor.is_floating_point() else tensor, places=places)


def _image_sides(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    if len(shape) == 2 or (len(shape) == 3 and shape[-1] in (1, 3, 4)):
        return shape[:2]
    return shape[1:] if len(shape) == 3 and shape[0] in (1, 3) else None


def _spooled(spool: Spool, pixels: Any) -> SpooledImage:
    """With the channels last, as Pillow takes them."""
    if pixels.ndim == 3:
        pixels = pixels if pixels.shape[-1] in (1, 3, 4) else pixels.transpose(1, 2, 0)
        pixels = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
    return spool.append(pixels.tobytes(), pixels.shape)


def row_places(file: str, count: int) -> list[str]:
    return [f"{file}, row {number}" for number in range(1, count + 1)]
