"""The models and batches that the profile benchmarks share."""

import io
import platform
from pathlib import Path

import pyarrow.parquet as pq
import timm
import torch
import transformers
from PIL import Image
from torch import nn
from torchvision import transforms


class Logits(nn.Module):
    """The peers need a model that returns a tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images).logits


def build(name, pretrained=True):
    """ResNet-18, the first four blocks of DINOv2's ViT-S/14 under a new head, or a tiny untrained ResNet."""
    torch.manual_seed(0)
    if name == "tiny":
        block = timm.models.resnet.BasicBlock
        return timm.models.ResNet(block, (1, 1, 1, 1), channels=(8,) * 4, zero_init_last=False).eval()
    if name == "resnet18":
        return timm.create_model("resnet18.a1_in1k", pretrained=pretrained, zero_init_last=False).eval()
    settings = {
        "num_labels": 1000,
        "num_hidden_layers": 4,
        "out_features": ["stage4"],
        "out_indices": [4],
        "attn_implementation": "eager",  # the peers cannot differentiate the fused attention twice
    }
    classifier = transformers.Dinov2ForImageClassification
    if pretrained:
        model = classifier.from_pretrained("facebook/dinov2-small", **settings)
    else:
        model = classifier(transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, **settings))
    model.dinov2.embeddings.mask_token.requires_grad_(False)  # nor can they take an unused parameter
    return Logits(model).eval()


def imagenet_batch(path, start, samples, pixels):
    """Rows of a Parquet file with the columns `image` and `label`."""
    prepare = transforms.Compose(
        [
            transforms.Resize(pixels),
            transforms.CenterCrop(pixels),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    rows = pq.read_table(path).slice(start, samples).to_pylist()
    images = [prepare(Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB")) for row in rows]
    return torch.stack(images), torch.tensor([row["label"] for row in rows])


def random_batch(start, samples, pixels):
    generator = torch.Generator().manual_seed(start)
    images = torch.randn(samples, 3, pixels, pixels, generator=generator)
    return images, torch.randint(1000, (samples,), generator=generator)


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor()
    )
    return f"{name}, one thread, torch {torch.__version__}"
