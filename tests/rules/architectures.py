"""PyTorch models to export and compare with, each with a function that makes a batch of a given size."""

import torch
import transformers
from torch import nn
from torch.nn import functional

from benchmarks.architectures.vision import resnet18


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU())

        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.enlarge = nn.ConvTranspose2d(32, 16, 2, 2)
        self.up = nn.ModuleList([block(32, 8), block(16, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](functional.max_pool2d(top, 2))
        bottom = self.down[2](functional.avg_pool2d(middle, 2))
        middle = self.up[0](torch.cat([self.enlarge(bottom), middle], 1))
        return self.head(
            self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2, mode="bilinear"), top], 1))
        )


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.layers = kind(8, 12, num_layers=2, batch_first=True, **options)
        self.head = nn.Linear(12 * (1 + self.layers.bidirectional), 5)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens))[0])


class Language(nn.Module):
    """A causal language model whose token 0 is padding."""

    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, tokens):
        return self.model(input_ids=tokens, attention_mask=(tokens > 0).long(), use_cache=False).logits


def gpt2():
    return Language(transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=4))


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return Language(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))


def images(size):
    return lambda batch: torch.randn(batch, 3, size, size)


def tokens(batch):
    drawn = torch.randint(1, 50, (batch, 7))
    drawn[0, -2:] = 0
    return drawn


ARCHITECTURES = {
    "resnet18": (lambda: resnet18(classes=10), images(64)),
    "unet": (UNet, images(16)),
    "lstm": (lambda: Recurrent(nn.LSTM), tokens),
    "gru": (lambda: Recurrent(nn.GRU, bidirectional=True), tokens),
    "gpt2": (gpt2, tokens),
    "llama": (llama, tokens),
}
