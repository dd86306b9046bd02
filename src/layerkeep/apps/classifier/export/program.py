"""The first and the last lines of an export's program, which read and answer as `predict` does."""

from layerkeep.apps.classifier.network.named import NamedClassifier

_TEXT = 'text = unicodedata.normalize("NFC", "Some text").strip()'
_IMAGE = """\
image = ImageOps.exif_transpose(Image.open("photo.jpg"))
if image.mode.startswith(("I", "F")):  # Pillow would clip deeper values rather than scale them
    values = np.asarray(image)
    bits = {bits}
    values = np.rint(255 * values) if image.mode == "F" else values >> (bits - 8)
    image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")"""
_BITS_IN_USE = "next((bits for bits in (8, 10, 12) if values.max() < 2**bits), 16)"
_ONE_LABEL = "print(max(probabilities, key=probabilities.get))"
_SEVERAL_LABELS = """\
best, *others = sorted(probabilities, key=probabilities.get, reverse=True)
print([best, *(name for name in others if probabilities[name] > 0.5)])"""


def imports(model: NamedClassifier, *more: str) -> str:
    own = (
        ["import unicodedata"]
        if model.kind == "text"
        else ["import numpy as np", "from PIL import Image, ImageOps"]
    )
    return "\n".join(sorted({*own, *more}, key=lambda line: (line.startswith("from"), line.lower())))


def opening(model: NamedClassifier) -> str:
    """Defines `text` or `image`."""
    return _TEXT if model.kind == "text" else _IMAGE.format(bits=model.bits or _BITS_IN_USE)


def answering(model: NamedClassifier) -> str:
    """From `probabilities`, by class."""
    return _ONE_LABEL if model.head.members is None else _SEVERAL_LABELS
