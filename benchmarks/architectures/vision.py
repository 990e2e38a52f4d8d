"""Models of images."""

from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.architectures.case import Batch, Case, Logits


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
            *(nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)),
        )
        projection = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.shortcut = nn.Sequential(*projection * (stride > 1))

    def forward(self, x: Any) -> Any:
        return torch.relu_(self.body(x) + self.shortcut(x))


def resnet18(classes: int = 1000) -> Any:
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(Residual(before, after) for before, after in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)),
    )


class UNet(nn.Module):
    """With GroupNorm and transposed convolutions. Its scores have the classes last."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._block(*pair) for pair in pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(self._block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 8, 1)

    @staticmethod
    def _block(before: int, after: int) -> Any:
        return nn.Sequential(
            *(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()),
            *(nn.Conv2d(after, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()),
        )

    def forward(self, x: Any) -> Any:
        skipped = [self.down[0](x)]
        for block in self.down[1:]:
            skipped.append(block(nn.functional.max_pool2d(skipped[-1], 2)))
        x = skipped.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), grow(x)], 1))
        return self.head(x).permute(0, 2, 3, 1)


class SegFormer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.SegformerConfig(num_labels=8, drop_path_rate=0.0, classifier_dropout_prob=0.0)
        self.model = transformers.SegformerForSemanticSegmentation(config)

    def forward(self, x: Any) -> Any:
        scores = nn.functional.interpolate(self.model(x).logits, size=x.shape[2:], mode="bilinear")
        return scores.permute(0, 2, 3, 1)


def mobilenet() -> Any:
    config = transformers.MobileNetV2Config(num_labels=1000, classifier_dropout_prob=0.0)
    return Logits(transformers.MobileNetV2ForImageClassification(config), "pixel_values")


def efficientnet() -> Any:
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
    config = transformers.EfficientNetConfig(**sizes, num_labels=1000, dropout_rate=0.0, drop_connect_rate=0.0)
    return Logits(transformers.EfficientNetForImageClassification(config), "pixel_values")


def convnext() -> Any:
    config = transformers.ConvNextConfig(num_labels=1000)
    return Logits(transformers.ConvNextForImageClassification(config), "pixel_values")


def swin() -> Any:
    config = transformers.SwinConfig(num_labels=1000, drop_path_rate=0.0)
    return Logits(transformers.SwinForImageClassification(config), "pixel_values")


def _images(rows: int, side: int) -> Batch:
    return {"x": torch.randn(rows, 3, side, side), "target": torch.randint(1000, (rows,))}


def _masks(rows: int, side: int) -> Batch:
    return {"x": torch.randn(rows, 3, side, side), "target": torch.randint(8, (rows, side, side))}


CASES = {
    "resnet18": Case(resnet18, _images, {"cuda": (64, 224), "cpu": (8, 224)}),
    "mobilenet": Case(mobilenet, _images, {"cuda": (64, 224), "cpu": (8, 224)}),
    "convnext": Case(convnext, _images, {"cuda": (32, 224), "cpu": (2, 224)}),
    "swin": Case(swin, _images, {"cuda": (32, 224), "cpu": (2, 224)}, spells_attention_out=True),
    "unet": Case(UNet, _masks, {"cuda": (16, 256), "cpu": (2, 256)}),
    "efficientnet": Case(efficientnet, _images, {"cuda": (64, 224), "cpu": (4, 224)}, is_held_out=True),
    "segformer": Case(SegFormer, _masks, {"cuda": (8, 512), "cpu": (2, 512)}, is_held_out=True),
}
