"""How many bits a set's 16-bit images use. A camera of 8, 10 or 12 bits often fills only the lowest."""

import contextlib
import re
from collections.abc import Iterable

import numpy as np
from PIL import Image

from layerkeep.data.readers.image_files import ImageSource, as_seen, opened
from layerkeep.system.errors import LayerkeepError, warn

_DEPTHS = (8, 10, 12, 16)
_DEEP_COLOUR = re.compile(r"(RGB.?|LA);16[BLN]")


class ImageSet:
    """Opens images on one scale. Stretching each by itself would make a dark and a pale one alike."""

    def __init__(self, images: Iterable[ImageSource], bits: int | None) -> None:
        self._images = images
        self.bits = bits
        """If none are given, the first 16-bit image that is opened makes the whole set decide them."""

    def open(self, source: ImageSource, place: str | None = None) -> Image.Image:
        with opened(source, place) as (image, place):
            if self.bits is None and _is_deep(image):
                self.bits = _bits_used(self._images)
                if self.bits < 16 and image.mode.startswith("I"):
                    warn(
                        f"The 16-bit images, such as {place}, use only {self.bits} bits of their range, so "
                        f"{2**self.bits - 1} is read as white. If that is wrong, save them in 8 bits."
                    )
            bits = self.bits or 16
            if (
                bits < 16
                and _is_deep(image)
                and (not image.mode.startswith("I") or _brightest(image) >> bits)
            ):
                raise LayerkeepError(
                    f"The 16-bit image at {place} cannot be read on the scale of {bits} bits that its set or "
                    "the model has: it is brighter, or in colour. Save it in 8 bits."
                )
            return as_seen(image, bits)


def _is_deep(image: Image.Image) -> bool:
    """Pillow keeps only the upper 8 bits of a colour, and says so in its plan for decoding."""
    return image.mode.startswith("I") or bool(_DEEP_COLOUR.search(str(getattr(image, "tile", ""))))


def _brightest(image: Image.Image) -> int:
    if image.mode.startswith("I"):
        return int(np.asarray(image).max())
    return int(np.asarray(image.convert("RGB")).max()) << 8


def _bits_used(images: Iterable[ImageSource]) -> int:
    brightest = 0
    for source in images:
        # A bad image is named when its turn comes.
        with contextlib.suppress(LayerkeepError), opened(source) as (image, _):
            brightest = max(brightest, _brightest(image) if _is_deep(image) else 0)
        if brightest >> _DEPTHS[-2]:
            return _DEPTHS[-1]
    return next(bits for bits in _DEPTHS if not brightest >> bits)
