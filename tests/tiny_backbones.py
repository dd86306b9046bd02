"""Small untrained models and data sets, saved as users have them."""

import csv

import timm
import transformers
from timm.models._hub import save_for_hf

from layerkeep.apps.research.datasets.local_sets import TEXT5_CLASSES

WORDS = [f"w{number}" for number in range(40)]
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_vit(folder):
    config = transformers.ViTConfig(**SMALL, intermediate_size=32, image_size=8, patch_size=4)
    config.initializer_range = 0.2
    transformers.ViTModel(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)
    return str(folder)


def save_dinov2(folder):
    config = transformers.Dinov2Config(**SMALL, image_size=16, patch_size=4)
    transformers.Dinov2Model(config).save_pretrained(folder)
    crop = {"height": 12, "width": 12}
    transformers.BitImageProcessor(size={"shortest_edge": 16}, crop_size=crop).save_pretrained(folder)
    return str(folder)


def save_timm_vit(folder):
    arguments = {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", **arguments)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return str(folder)


def save_bert(folder):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = transformers.BertConfig(
        **SMALL, intermediate_size=32, vocab_size=len(tokens), max_position_embeddings=16
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={token: place for place, token in enumerate(tokens)}).save_pretrained(
        folder
    )
    return str(folder)


def write_text5(root):
    """Each class has a word of its own, repeated up to four times."""
    words = iter(WORDS)
    for name, classes in TEXT5_CLASSES.items():
        own = [next(words) for _ in range(classes)]
        rows = [(" ".join([word] * times), label) for label, word in enumerate(own) for times in range(1, 5)]
        (root / "text5" / name).mkdir(parents=True)
        for split in ("train", "test"):
            with (root / "text5" / name / f"{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *rows])
    return root
