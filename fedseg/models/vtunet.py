"""VT-UNet (Peiris et al. 2021): a U-Net of 3-D shifted-window transformer blocks. Features are (B, D, H, W, C)."""

import math

import torch
from monai.networks.layers.drop_path import DropPath
from monai.networks.nets.swin_unetr import compute_mask, get_window_size, window_partition, window_reverse
from torch import nn
from torch.nn import functional

EMBEDDING_SIZE = 4
WINDOW_SIZE = 7
DEPTHS = (2, 2, 2, 1)
MAX_DROP_PATH_RATE = 0.1
_SPATIAL_AXES = (1, 2, 3)

KeysAndValues = tuple[torch.Tensor, torch.Tensor]


class WindowBlock(nn.Module):
    """A Swin transformer block: attention within windows, optionally shifted, and an MLP."""

    def __init__(self, width: int, heads: int, shifted: bool, drop_path: float) -> None:
        super().__init__()
        self.heads = heads
        self.shift = WINDOW_SIZE // 2 if shifted else 0
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.relative_position = nn.Parameter(
            nn.init.trunc_normal_(torch.empty(heads, (2 * WINDOW_SIZE - 1) ** 3), std=0.02)
        )
        self.merge_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.drop_path = DropPath(drop_path)

    def forward(
        self, features: torch.Tensor, encoder_keys_and_values: KeysAndValues | None = None
    ) -> tuple[torch.Tensor, KeysAndValues]:
        """Return the output, keys and values. A decoder block averages self-attention and cross-attention."""
        batch, *shape, width = features.shape
        window, shift = get_window_size(shape, (WINDOW_SIZE,) * 3, (self.shift,) * 3)
        padded = [math.ceil(size / step) * step for size, step in zip(shape, window, strict=True)]
        padding = [amount for axis in (2, 1, 0) for amount in (0, padded[axis] - shape[axis])]
        rolled = functional.pad(self.norm(features), (0, 0, *padding)).roll([-step for step in shift], _SPATIAL_AXES)
        projected = self.query_key_value(window_partition(rolled.contiguous(), window))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

        bias = self._compute_position_bias(window)[None]
        if any(shift):
            bias = (bias + compute_mask(padded, window, shift, features.device)[:, None]).repeat(batch, 1, 1, 1)

        def apply_attention(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            attended = functional.scaled_dot_product_attention(query, keys, values, bias.to(query.dtype))
            windows = self.merge_heads(attended.transpose(1, 2).flatten(2)).view(-1, *window, width)
            volume = window_reverse(windows, window, [batch, *padded]).roll(shift, _SPATIAL_AXES)
            mixed = features + self.drop_path(volume[:, : shape[0], : shape[1], : shape[2]])
            return mixed + self.drop_path(self.mlp(mixed))

        output = apply_attention(key, value)
        if encoder_keys_and_values:
            output = (output + apply_attention(*encoder_keys_and_values)) / 2 + self.mlp(
                _compute_sinusoidal_encoding(shape, width, features.device)
            )
        return output, (key, value)

    def _compute_position_bias(self, window: tuple[int, ...]) -> torch.Tensor:
        coordinates = torch.cartesian_prod(
            *(torch.arange(size, device=self.relative_position.device) for size in window)
        )
        z, y, x = (coordinates[:, None] - coordinates + WINDOW_SIZE - 1).unbind(-1)
        span = 2 * WINDOW_SIZE - 1
        return self.relative_position[:, (z * span + y) * span + x]


def _compute_sinusoidal_encoding(shape: list[int], width: int, device: torch.device) -> torch.Tensor:
    """Return a (1, *shape, width) position encoding, with a third of the channels for each axis."""
    count = math.ceil(width / 6)
    frequencies = 10_000.0 ** (-torch.arange(count, device=device) / count)
    coordinates = torch.cartesian_prod(*(torch.arange(size, device=device) for size in shape))
    angles = coordinates[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1).view(1, *shape, -1)[..., :width]


class PatchMerging(nn.Sequential):
    """A layer that downsamples the two in-plane axes by 2, and doubles the width."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, bias=False))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        neighbors = features.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).transpose(3, 4).flatten(4)
        return super().forward(neighbors)


class PatchExpanding(nn.Module):
    """A layer that upsamples each token into a `block` of tokens."""

    def __init__(self, in_channels: int, out_channels: int, block: tuple[int, int, int]) -> None:
        super().__init__()
        self.block = block
        self.spread = nn.Linear(in_channels, math.prod(block) * out_channels, bias=False)
        self.norm = nn.LayerNorm(out_channels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        blocks: torch.Tensor = self.norm(self.spread(features).unflatten(-1, (*self.block, -1)))
        return blocks.permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2)


class VTUNet(nn.Module):
    """A network from (B, in_channels, D, H, W) images to logits. `width` is the first stage's embedding size."""

    def __init__(self, in_channels: int, out_channels: int, width: int) -> None:
        super().__init__()

        def build_stage(index: int) -> nn.ModuleList:
            heads = math.gcd(width, 3) << index
            offset = sum(DEPTHS[:index])
            rates = [MAX_DROP_PATH_RATE * (offset + block) / (sum(DEPTHS) - 1) for block in range(DEPTHS[index])]
            return nn.ModuleList(
                WindowBlock(width << index, heads, shifted=block % 2 == 1, drop_path=rate)
                for block, rate in enumerate(rates)
            )

        widths = [width << index for index in range(len(DEPTHS) - 1)]
        self.embed = nn.Conv3d(in_channels, width, EMBEDDING_SIZE, EMBEDDING_SIZE)
        self.embed_norm = nn.LayerNorm(width)
        self.encoder = nn.ModuleList(build_stage(index) for index in range(len(widths)))
        self.merges = nn.ModuleList(PatchMerging(stage_width) for stage_width in widths)
        self.bottleneck = WindowBlock(
            2 * widths[-1], math.gcd(width, 3) << len(widths), shifted=False, drop_path=MAX_DROP_PATH_RATE
        )
        self.bottleneck_norm = nn.LayerNorm(2 * widths[-1])
        self.representation = nn.Identity()  # exposes the bottleneck features to algorithms, channels first
        self.expands = nn.ModuleList(PatchExpanding(2 * stage_width, stage_width, (1, 2, 2)) for stage_width in widths)
        self.joins = nn.ModuleList(nn.Linear(2 * stage_width, stage_width, bias=False) for stage_width in widths)
        self.decoder = nn.ModuleList(build_stage(index) for index in range(len(widths)))
        self.head = nn.Sequential(
            nn.LayerNorm(width),
            PatchExpanding(width, width, (EMBEDDING_SIZE, EMBEDDING_SIZE, EMBEDDING_SIZE)),
            nn.Linear(width, out_channels, bias=False),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.embed_norm(self.embed(images).movedim(1, -1))
        skips = []
        for blocks, merge in zip(self.encoder, self.merges, strict=True):
            stage_input = features
            stage_keys_and_values = []
            for block in blocks.children():
                features, keys_and_values = block(features)
                stage_keys_and_values.append(keys_and_values)
            skips.append((stage_input, stage_keys_and_values))
            features = merge(features)
        features = self.bottleneck_norm(self.bottleneck(features)[0])
        features = self.representation(features.movedim(-1, 1)).movedim(1, -1)
        for index, (stage_input, stage_keys_and_values) in reversed(list(enumerate(skips))):
            features = self.joins[index](torch.cat([self.expands[index](features), stage_input], dim=-1))
            for block, keys_and_values in zip(self.decoder[index].children(), stage_keys_and_values, strict=True):
                features, _ = block(features, keys_and_values)
        features = self.head(features)
        return features.movedim(-1, 1)
