"""Tiny models saved as users have them. Those in capitals are trained classifiers of `CLASSES`."""

import functools

import numpy as np
import pytest
import timm
import tiny_backbones
import torch
import transformers
from tiny_backbones import SMALL, WORDS

from layerkeep.apps.classifier.heads.head import Head
from layerkeep.apps.classifier.network.starting import open_classifier

CLASSES = ["pear", "apple", "crème"]
TOKENS = {token: place for place, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
TEXT = {"vocab_size": len(TOKENS), "initializer_range": 0.2}
ENCODER = {**SMALL, **TEXT, "intermediate_size": 32, "max_position_embeddings": 16, "pad_token_id": 0}
PATCHES = {**SMALL, "image_size": 16, "patch_size": 4, "initializer_range": 0.2}
CONFIGS = {
    "ViT": {**PATCHES, "intermediate_size": 32},
    "Dinov2": PATCHES,
    "Beit": {
        **PATCHES,
        "intermediate_size": 32,
        "use_relative_position_bias": True,
        "use_absolute_position_embeddings": True,
    },
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "Bert": ENCODER,
    "Roberta": {**ENCODER, "max_position_embeddings": 130},
    "DistilBert": {**TEXT, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 3},
    "GPT2": {**TEXT, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 3},
    "XLNet": {**TEXT, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 32, "pad_token_id": 0},
}
TIMM = {
    "TimmXcit": ("xcit_nano_12_p16_224", {"img_size": 32, "depth": 1, "embed_dim": 16}),
    "TimmResNet": ("test_resnet", {}),
    "TimmViT": ("test_vit", {"img_size": 32, "depth": 1}),
    "TimmDistilled": ("deit_tiny_distilled_patch16_224", {"img_size": 32, "depth": 1, "embed_dim": 12}),
}


def save_transformers(family, folder):
    config = getattr(transformers, f"{family}Config")(**CONFIGS[family], id2label=dict(enumerate(CLASSES)))
    if "vocab_size" in CONFIGS[family]:
        model = transformers.AutoModelForSequenceClassification.from_config(config)
        inputs = ["input_ids", "attention_mask"]
        processor = transformers.BertTokenizer(vocab=TOKENS, model_input_names=inputs)
    else:
        model = transformers.AutoModelForImageClassification.from_config(config)
        crop = {"height": 16, "width": 16}
        processor = transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size=crop)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def save_timm(name, folder):
    architecture, arguments = TIMM[name]
    model = timm.create_model(architecture, num_classes=len(CLASSES), **arguments)
    timm.models.save_for_hf(
        model, folder, {"label_names": CLASSES}, safe_serialization=True, data_config={"img_size": 32}
    )


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """From a model's name to its folder."""

    @functools.cache
    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            if name.islower():
                return getattr(tiny_backbones, f"save_{name}")(folder)
            (save_timm if name in TIMM else save_transformers)(name, folder)
        return str(folder)

    return saved


@pytest.fixture(scope="session")
def samples():
    photos = np.random.default_rng(0).integers(256, size=(2, 40, 50, 3), dtype=np.uint8)
    return {"image": list(photos), "text": ["w1 w2", "w3 w4 " * 20]}


@pytest.fixture(scope="session")
def learned(source):
    """A classifier as after an update: every weight has moved, and it has four classes."""

    @torch.no_grad()
    def opened(name, kind, quadratic=False, **options):
        model = open_classifier(source(name), kind, **options)
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        features = model.head_weight.shape[1]
        head = Head(torch.randn(4, features) / features**0.5, torch.randn(4))
        if quadratic:
            head = head._replace(axes=torch.randn(4, 2, features) / features, offsets=torch.randn(4, 2))
        model.set_head([*CLASSES, 'a "b"\\'], head)
        return model

    return opened
