import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from saved_data import pairs, write

from layerkeep import LayerkeepError, LayerkeepWarning

pytestmark = [pytest.mark.usefixtures("empty_folder"), pytest.mark.filterwarnings("error")]


def save_deep(values, ending="png"):
    Path("d/scan").mkdir(parents=True)
    for index, value in enumerate(values):
        Image.fromarray(np.full((4, 4), value, np.uint16)).save(f"d/scan/{index}.{ending}")


@pytest.mark.parametrize("ending", ["png", "tif"])
@pytest.mark.parametrize("bits", [8, 10, 12])
def test_a_set_that_fills_only_the_lower_bits_keeps_its_shades(bits, ending):
    save_deep([shade << (bits - 8) for shade in (3, 40, 200)], ending)
    with pytest.warns(LayerkeepWarning, match=f"use only {bits} bits") as caught:
        assert [shade for shade, _ in pairs("d")] == [3, 40, 200]
    assert len(caught) == 1


def test_a_dark_image_in_a_full_range_is_not_stretched():
    save_deep([4000, 60_000])
    assert [shade for shade, _ in pairs("d")] == [15, 234]


def test_colours_that_fill_only_the_lower_bits_are_refused():
    def colour_png(value):
        chunks = [
            b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
            b"IDAT" + zlib.compress(b"\0" + struct.pack(">H", value) * 3),
            b"IEND",
        ]
        framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        return b"\x89PNG\r\n\x1a\n" + b"".join(framed)

    write("d/scan/a.png", colour_png(200 << 8))
    assert pairs("d") == [(200, "scan")]
    write("d/scan/a.png", colour_png(4095))
    with pytest.raises(LayerkeepError, match="in colour"):
        pairs("d")
