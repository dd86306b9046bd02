"""The README of an export, with a program that predicts as layerkeep does."""

import inspect
from typing import Any

from layerkeep.apps.classifier.export import program
from layerkeep.apps.classifier.folder.manifest import BACKBONE
from layerkeep.apps.classifier.folder.stored import HEAD
from layerkeep.apps.classifier.heads.head import Head
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.encoders import ImageEncoder, TextEncoder
from layerkeep.models.features import ImageFeatures, network_type
from layerkeep.models.loading import auto_classifier

_PAGE = """\
# {title} classifier

Exported by layerkeep. It needs only `pip install {packages}`.

{layout}

Run this from the folder that holds this file:

```python
{program}
```
"""
_APART = (
    f"`{BACKBONE}/` is a {{library}} model that gives features, `{HEAD}` the head on them, and "
    "`classes.json` the names of its classes."
)


def readme(network: Any, model: NamedClassifier, whole: bool) -> str:
    """`whole` says that `network` holds the head, which otherwise lies beside it."""
    encoder, head = model.encoder, model.head
    is_timm, is_text = network_type(network) == "timm", isinstance(encoder, TextEncoder)
    library, place = "timm" if is_timm else "Transformers", "." if whole else BACKBONE
    if is_timm:
        setup, outputs = _timm(place), "model(prepare(image)[None])[0]"
        names = 'model.pretrained_cfg["label_names"]'
    else:
        setup, outputs = _transformers(network, encoder, place), _transformers_outputs(network)
        names = "[model.config.id2label[place] for place in range(model.config.num_labels)]"
    imports = {"import torch", f"import {library.lower()}"}
    if not is_text and not is_timm:
        imports |= {"from torchvision import transforms"}
    if not whole:
        imports |= {"import json", "from pathlib import Path", "from safetensors.torch import load_file"}
        setup.append(f'head = load_file("{HEAD}")')
        names = 'json.loads(Path("classes.json").read_text())'
    steps = [f"logits = {outputs}"]
    if not whole:
        steps = [*(_two_stages(network) if model.earlier_stage else [f"features = {outputs}"]), *_head(head)]
    shares = "logits.softmax(0)" if head.members is None else '(logits.softmax(0) @ head["members"])'
    lines = [
        program.imports(model, *imports),
        "",
        *setup,
        f"classes = {names}",
        "",
        program.opening(model),
        *['inputs = tokenizer(text, truncation=True, return_tensors="pt")'] * is_text,
        "with torch.no_grad():",
        *(f"    {step}" for step in steps),
        f"probabilities = dict(zip(classes, {shares}.tolist()))",
        program.answering(model),
    ]
    layout = f"This folder is a {library} model with its class names and its preprocessing."
    return _PAGE.format(
        title="Text" if is_text else "Image",
        packages="timm" if is_timm else "torch transformers" + ("" if is_text else " torchvision"),
        layout=layout if whole else _APART.format(library=library),
        program="\n".join(lines),
    )


def _head(head: Head) -> list[str]:
    linear = 'logits = head["weight"] @ features + head["bias"]'
    squares = 'logits += (head["axes"] @ features + head["offsets"]).square().sum(1)'
    return [linear] if head.axes is None else [linear, squares]


def _two_stages(network: Any) -> list[str]:
    """Only convolutional and other staged image networks have them."""
    if isinstance(network, ImageFeatures):
        call = "outputs = model(prepare(image)[None], output_hidden_states=True)"
        stage, last = "outputs.hidden_states[-2]", "outputs.pooler_output.flatten()"
    else:
        call = "last, stages = model.forward_intermediates(prepare(image)[None])"
        stage, last = "stages[-2]", "model.forward_head(last)[0]"
    return [call, f"features = torch.cat([{stage}[0].mean((1, 2)), {last}])"]


def _timm(place: str) -> list[str]:
    return [
        f'model = timm.create_model("local-dir:{place}", pretrained=True).eval()',
        "prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
    ]


def _transformers(network: Any, encoder: ImageEncoder | TextEncoder, place: str) -> list[str]:
    auto, options = "AutoModel", ""
    if network_type(network) == "transformers-classifier":
        auto = auto_classifier("text" if isinstance(encoder, TextEncoder) else "image").__name__
    elif "add_pooling_layer" in inspect.signature(type(network.model)).parameters:
        options = ", add_pooling_layer=False" if getattr(network.model, "pooler", None) is None else ""
    model = f'model = transformers.{auto}.from_pretrained("{place}"{options}).eval()'
    if isinstance(encoder, TextEncoder):
        return [model, f'tokenizer = transformers.AutoTokenizer.from_pretrained("{place}")']
    side, mode = int(encoder.size / encoder.crop_share), encoder.interpolation.upper()
    resized = side if encoder.keeps_aspect else (side, side)
    return [
        model,
        "# The steps of training. The saved image processor has the same, but rounds a little differently.",
        "prepare = transforms.Compose([",
        f"    transforms.Resize({resized}, transforms.InterpolationMode.{mode}),",
        f"    transforms.CenterCrop({encoder.size}),",
        "    transforms.ToTensor(),",
        f"    transforms.Normalize({encoder.mean}, {encoder.std}),",
        "])",
    ]


def _transformers_outputs(network: Any) -> str:
    if isinstance(network, ImageFeatures):
        options = "".join(f", {name}={value}" for name, value in network.options.items())
        call = f"model(prepare(image)[None]{options})"
        features = "last_hidden_state[0, 0]" if network.has_class_token else "pooler_output.flatten()"
    else:
        call, features = "model(**inputs)", "last_hidden_state[0].mean(0)"
    return f"{call}.{'logits[0]' if network_type(network) == 'transformers-classifier' else features}"
