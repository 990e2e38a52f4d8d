"""ResNet-18 in PyTorch, with the ImageNet weights that timm publishes. BatchNorm is folded into the convolutions."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn


class _Block(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.first, self.second, self.shortcut = first, second, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def pretrained() -> nn.Sequential:
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def folded(convolution: str, norm: str, stride: int = 1) -> nn.Module:
        weight = stored[f"{convolution}.weight"]
        mean, variance, gain, shift = (
            stored[f"{norm}.{each}"] for each in ("running_mean", "running_var", "weight", "bias")
        )
        layer = nn.Conv2d(weight.shape[1], weight.shape[0], weight.shape[2], stride, weight.shape[2] // 2)
        layer.weight, layer.bias = nn.utils.fuse_conv_bn_weights(weight, None, mean, variance, 1e-5, gain, shift)
        return layer.requires_grad_()

    def block(name: str) -> nn.Module:
        shrinks = f"{name}.downsample.0.weight" in stored
        shortcut = folded(f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else nn.Identity()
        return _Block(
            folded(f"{name}.conv1", f"{name}.bn1", 1 + shrinks), folded(f"{name}.conv2", f"{name}.bn2"), shortcut
        )

    last = nn.Linear(512, 1000)
    last.load_state_dict({"weight": stored["fc.weight"], "bias": stored["fc.bias"]})
    stem = folded("conv1", "bn1", 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = (block(f"layer{stage}.{index}") for stage in range(1, 5) for index in range(2))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), last).eval()
