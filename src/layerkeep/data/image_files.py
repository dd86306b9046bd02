"""Finding and opening image files."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from layerkeep.errors import LayerkeepError

IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm")


def images_by_subfolder(root: Path) -> dict[str, list[Path]]:
    """The images at any depth under each subfolder that has some, all sorted. Hidden files are left out."""
    found: dict[str, list[Path]] = {}
    for file in sorted(root.glob("*/**/*")):
        parts = file.relative_to(root).parts
        if file.suffix.lower() in IMAGE_ENDINGS and not any(part.startswith(".") for part in parts):
            found.setdefault(parts[0], []).append(file)
    return found


def open_image(
    source: Path | str | Image.Image | bytes | np.ndarray[Any, Any], place: str | None = None
) -> Image.Image:
    """Upright and in RGB, from a file, its content or an array of bytes."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source).convert("RGB")
    if isinstance(source, Image.Image):
        return ImageOps.exif_transpose(source).convert("RGB")
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):
            # Pillow would clip 16-bit values at 255 rather than scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        place = place or (str(source) if isinstance(source, Path) else "a row of the data set's table")
        raise LayerkeepError(
            f"Could not read the image at {place} ({error}). Remove or replace it."
        ) from error
