"""A `NamedClassifier` with any head as one ONNX graph."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.apps.classifier.export import program
from layerkeep.apps.classifier.export.weights import write_classes
from layerkeep.apps.classifier.heads.head import familiarity
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.encoders import PADDING, ImageEncoder, TextEncoder
from layerkeep.models.features import probe_values
from layerkeep.models.loading import explained_error
from layerkeep.models.new_folder import new_folder
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.extras import library

_GRAPH = "model.onnx"
_TOLERANCE = 1e-3
_PAGE = """\
# Classifier in ONNX

Exported by layerkeep. It needs only `pip install onnxruntime {package}`.

`model.onnx` takes a batch of any size, and its first two outputs are the `logits` and the `probabilities`
of the classes in `classes.json`.{rejection}

Run this from the folder that holds this file:

```python
{imports}

{opening}
{preparation}
outputs = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
probabilities = dict(zip(json.loads(Path("classes.json").read_text()), outputs[1][0].tolist()))
{answering}
```
"""
_IMPORTS = ("import json", "from pathlib import Path", "import numpy as np", "import onnxruntime")
_REJECTION = """ The third is each input's `familiarity`. `thresholds.json` gives, for a share of known
inputs to turn away, the familiarity below which to do so."""
_TEXT = """\
tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
tokenizer.enable_truncation({max_length})
tokenizer.enable_padding()
rows = tokenizer.encode_batch([text])
inputs = {{
    "input_ids": np.array([row.ids for row in rows], np.int64),
    "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
}}"""
_IMAGE = """\
width, height = {resized}
left, top = round((width - {size}) / 2), round((height - {size}) / 2)
image = image.resize((width, height), Image.Resampling.{filter})
image = image.crop((left, top, left + {size}, top + {size}))
pixels = (np.asarray(image) / 255 - {mean}) / {std}
inputs = {{"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)}}"""


class _Graph(nn.Module):
    def __init__(self, model: NamedClassifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        backbone: Any = self.model.backbone
        features = self.model.features(inputs) if mask is None else backbone.masked(inputs, mask.bool())
        head = self.model.head
        outputs = head.logits(features), head.probabilities(features)
        return outputs if head.centres is None else (*outputs, familiarity(features, head.centres))


@torch.no_grad()
def export_onnx(model: NamedClassifier, folder: Path) -> None:
    """The graph is run before it is handed over, on a batch of another size than it was traced with."""
    library("onnxscript", "onnx")
    runtime, encoder, graph = library("onnxruntime", "onnx"), model.encoder, _Graph(model).eval()
    values = probe_values(encoder)
    traced, checked = _inputs(encoder([*values, values[0]])), _inputs(encoder(values))
    outputs = ["logits", "probabilities", "familiarity"][: 2 + (model.head.centres is not None)]
    varying = dict.fromkeys(range(1 + isinstance(encoder, TextEncoder)), torch.export.Dim.DYNAMIC)
    remedy = "Export without --onnx."
    with new_folder(folder) as staging:
        with (
            explained_error("Could not export this backbone to ONNX", remedy),
            warnings.catch_warnings(action="ignore"),
        ):
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            exported: Any = torch.onnx.export(
                graph,
                tuple(traced.values()),
                input_names=list(traced),
                output_names=outputs,
                dynamic_shapes=[varying] * len(traced),
                verbose=False,
            )
            # Each node comes with a stack trace, whose paths are those of this machine.
            library("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(exported.model)
            exported.save(staging / _GRAPH, external_data=False)
            feed = {name: tensor.numpy() for name, tensor in checked.items()}
            (found,) = runtime.InferenceSession(staging / _GRAPH).run(["probabilities"], feed)
        expected = model.head.probabilities(model.features(encoder(values)))
        if not torch.allclose(torch.from_numpy(found), expected, atol=_TOLERANCE):
            raise LayerkeepError(
                f"The ONNX graph of this backbone does not predict as the model does. {remedy}"
            )
        _write_companions(model, staging)


def _inputs(batch: Tensor) -> dict[str, Tensor]:
    if batch.is_floating_point():
        return {"pixel_values": batch.contiguous()}
    batch = batch[:, : int((batch != PADDING).sum(1).max())]
    return {"input_ids": batch.clamp(min=0), "attention_mask": (batch != PADDING).long()}


def _write_companions(model: NamedClassifier, folder: Path) -> None:
    encoder, thresholds = model.encoder, model.head.thresholds
    write_classes(model, folder)
    if thresholds is not None:
        shares = {f"{at / (len(thresholds) - 1):g}": value for at, value in enumerate(thresholds.tolist())}
        (folder / "thresholds.json").write_text(json.dumps(shares, indent=2) + "\n", encoding="utf-8")
    if isinstance(encoder, TextEncoder):
        encoder.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    page = _PAGE.format(
        package="pillow" if isinstance(encoder, ImageEncoder) else "tokenizers",
        rejection="" if thresholds is None else _REJECTION,
        imports=program.imports(model, *_IMPORTS, *["import tokenizers"] * (model.kind == "text")),
        opening=program.opening(model),
        preparation=_preparation(encoder),
        answering=program.answering(model),
    )
    (folder / "README.md").write_text(page, encoding="utf-8")


def _preparation(encoder: ImageEncoder | TextEncoder) -> str:
    if isinstance(encoder, TextEncoder):
        return _TEXT.format(max_length=encoder.max_length)
    side = int(encoder.size / encoder.crop_share)
    resized = (
        f"({side} * each // min(image.size) for each in image.size)"
        if encoder.keeps_aspect
        else f"{side}, {side}"
    )
    settings = {"size": encoder.size, "mean": encoder.mean, "std": encoder.std}
    return _IMAGE.format(resized=resized, filter=encoder.interpolation.upper(), **settings)
