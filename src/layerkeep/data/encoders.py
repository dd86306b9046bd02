"""From images and texts to a batch of a network's inputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from layerkeep.data.readers.image_files import open_image
from layerkeep.system.extras import library

Augmentation = Literal["crop", "flip", "brightness"]
PADDING = -1
MAX_IMAGE_SIZE = 1024
MAX_TOKENS = 32_768
_BRIGHTNESS = 63 / 255  # as in SLCA's settings


class Encoder(Protocol):
    def __call__(self, values: Iterable[Any], seeds: Tensor | None = None) -> Tensor:
        """With `seeds`, one for each value, the batch is for training and may be augmented."""


@dataclass(frozen=True)
class ImageEncoder:
    """Resizes to `size` / `crop_share`, cuts out the centre and standardises. The defaults are ImageNet's."""

    size: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    crop_share: float = 1.0
    keeps_aspect: bool = True
    augment: tuple[Augmentation, ...] = ()
    bits: int | None = None
    """For `Examples.bits`, once the model has learned 16-bit images."""

    def __call__(self, values: Iterable[Any], seeds: Tensor | None = None) -> Tensor:
        plain, augmented = self._transforms
        # One at a time, since a photo is far larger than what is made of it.
        opened = map(open_image, values)
        if seeds is None or not self.augment:
            images = [plain(image) for image in opened]
        else:
            # A seed for each image makes it the same in any batch, loader process and rank.
            images = []
            with torch.random.fork_rng(devices=[]):
                for image, seed in zip(opened, seeds.tolist(), strict=True):
                    torch.default_generator.manual_seed(seed)
                    images.append(augmented(image))
        pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images])).float().div_(255)
        return pixels.sub_(torch.tensor(self.mean)).div_(torch.tensor(self.std)).permute(0, 3, 1, 2)

    @cached_property
    def _transforms(self) -> tuple[Any, Any]:
        transforms = library("torchvision.transforms", "vision")
        mode, side = transforms.InterpolationMode(self.interpolation), int(self.size / self.crop_share)
        plain = [
            transforms.Resize(side if self.keeps_aspect else (side, side), mode),
            transforms.CenterCrop(self.size),
        ]
        crop = [transforms.RandomResizedCrop(self.size, interpolation=mode)]
        augmented = [
            *(crop if "crop" in self.augment else plain),
            *[transforms.RandomHorizontalFlip()] * ("flip" in self.augment),
            *[transforms.ColorJitter(brightness=_BRIGHTNESS)] * ("brightness" in self.augment),
        ]
        return transforms.Compose(plain), transforms.Compose(augmented)


@dataclass(frozen=True)
class TextEncoder:
    """Token ids, filled up to `max_length` with PADDING, so that one tensor holds the mask too."""

    tokenizer: Any
    max_length: int

    def __call__(self, values: Iterable[Any], seeds: Tensor | None = None) -> Tensor:
        rows = self.tokenizer(list(values), truncation=True, max_length=self.max_length)["input_ids"]
        batch = np.full((len(rows), self.max_length), PADDING, np.int64)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = row
        return torch.from_numpy(batch)

    def cuts(self, text: str) -> bool:
        return (
            len(self.tokenizer(text, truncation=True, max_length=self.max_length + 1).input_ids)
            > self.max_length
        )


@dataclass(frozen=True)
class PixelEncoder:
    """Standardises one tensor of images with channels last, after any `permutation` of their pixels."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    permutation: Tensor | None = None

    def __call__(self, values: Any, seeds: Tensor | None = None) -> Tensor:
        count, height, width, channels = values.shape
        flat = values.view(count, -1).float()
        if self.permutation is not None:
            positions = self.permutation[:, None] * channels + torch.arange(channels)
            flat = flat.gather(1, positions.view(1, -1).to(flat.device).expand_as(flat))
        # Broadcasting over whole images vectorises; broadcasting over three channels does not.
        mean, std = torch.tensor([self.mean, self.std], device=flat.device).repeat(1, height * width)
        images: Tensor = flat.sub_(mean).div_(std).view(count, height, width, channels)
        # The view keeps channels last in memory, where CPU convolution and pooling are fastest.
        return images.permute(0, 3, 1, 2)
