"""nnUnetFormer (Guo et al. 2023): an nnU-Net with transformer modules in its deepest levels."""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from fedseg.models.config import NetworkSettings, Norm, compute_total_stride
from fedseg.models.layers import Convolution, InstanceNorm
from fedseg.support.settings import Patch
from fedseg.tasks.task import Task

_NEGATIVE_SLOPE = 0.01
_MAX_NORM_GROUPS = 32


class TransformerLayer(nn.Module):
    """Pre-norm attention and MLP: the paper's equations 1 and 2."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.merge_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Transform (B, tokens, width) `tokens`, preserving their shape."""
        projected = self.query_key_value(self.attention_norm(tokens))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.merge_heads(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class TransformerModule(nn.Module):
    """Global self-attention over the voxels of a level with spatial shape `grid`: the paper's Figure 2."""

    def __init__(
        self, channels: int, grid: tuple[int, ...], width: int, layers: int, heads: int, residual: bool
    ) -> None:
        super().__init__()
        self.residual = residual
        self.grid = grid
        # On channels-last tensors, a linear layer is the paper's 1x1x1 convolution without a copy.
        self.embed = nn.Linear(channels, width)
        self.position = nn.Parameter(nn.init.trunc_normal_(torch.empty(math.prod(grid), width), std=0.02))
        self.layers = nn.Sequential(*(TransformerLayer(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        self.restore = nn.Linear(width, channels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Transform (B, C, D, H, W) `features`, preserving their shape. Every voxel is a token."""
        tokens = self.embed(features.movedim(1, -1).flatten(1, 3)) + self._interpolate_position(features.shape[2:])
        restored: torch.Tensor = self.restore(self.layers(tokens))
        restored = restored.unflatten(1, features.shape[2:]).movedim(-1, 1)
        return features + restored if self.residual else restored

    def _interpolate_position(self, grid: tuple[int, ...]) -> torch.Tensor:
        """Return the position embedding, interpolated from the training patch's grid to `grid`."""
        if grid == self.grid:
            return self.position
        embedding = self.position.T.unflatten(1, self.grid)[None]
        return functional.interpolate(embedding, grid, mode="trilinear")[0].flatten(1).T


def _build_norm_layer(norm: Norm, width: int) -> nn.Module:
    match norm:
        case "batch":
            return nn.BatchNorm3d(width)
        case "instance":
            return InstanceNorm(width)
        case "group":
            return nn.GroupNorm(math.gcd(_MAX_NORM_GROUPS if width >= _MAX_NORM_GROUPS else 2, width), width)


class ConvBlock(nn.Sequential):
    """Convolution, normalization and leaky ReLU."""

    def __init__(
        self, in_channels: int, out_channels: int, settings: NetworkSettings, kernel: Patch, stride: Patch = (1, 1, 1)
    ) -> None:
        depth, height, width = kernel
        padding = (depth // 2, height // 2, width // 2)
        convolution = Convolution(in_channels, out_channels, kernel, stride, padding, bias=settings.convolution_bias)
        super().__init__(
            convolution, _build_norm_layer(settings.norm, out_channels), nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True)
        )

    def fold_norm(self) -> None:
        """Fold a BatchNorm into the convolution's weights. This is valid for inference only."""
        convolution, norm, _ = self
        if isinstance(convolution, nn.Conv3d) and isinstance(norm, nn.BatchNorm3d):
            self[0] = fuse_conv_bn_eval(convolution, norm)
            self[1] = nn.Identity()


class DecoderLevel(nn.Module):
    """Upsampling by `stride`, concatenation with the skip connection, and two convolution blocks."""

    def __init__(
        self,
        in_channels: int,
        skip_width: int,
        out_channels: int,
        settings: NetworkSettings,
        kernel: Patch,
        stride: Patch,
    ) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose3d(in_channels, skip_width, stride, stride, bias=False)
        self.blocks = nn.Sequential(
            ConvBlock(2 * skip_width, skip_width, settings, kernel),
            ConvBlock(skip_width, out_channels, settings, kernel),
        )

    def forward(self, features: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.blocks(torch.cat([self.upsample(features), skip], dim=1))


class Head(Convolution):
    """A segmentation head. Each input voxel predicts the logits of a `block` of output voxels, as in pixel shuffle."""

    def __init__(self, width: int, out_channels: int, block: Patch, bias: bool) -> None:
        super().__init__(width, out_channels * math.prod(block), 1, bias=bias)
        self.block = block

    @torch.no_grad()
    def initialize_logits(self, logits: torch.Tensor) -> None:
        """Set the bias to `logits`, and give all voxels of a block equal weights, to avoid checkerboard artifacts."""
        voxel_count = math.prod(self.block)
        self.weight.copy_(self.weight[: len(logits)].repeat_interleave(voxel_count, dim=0))
        if self.bias is not None:
            self.bias.copy_(logits.repeat_interleave(voxel_count))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        logits = super().forward(features)
        if self.block == (1, 1, 1):
            return logits
        # From (B, out_channels, *block, D, H, W), interleave each block axis with its spatial axis.
        blocks = logits.unflatten(1, (-1, *self.block))
        return blocks.permute(0, 1, 5, 2, 6, 3, 7, 4).flatten(6, 7).flatten(4, 5).flatten(2, 3)


def _build_transformer(settings: NetworkSettings, level: int, patch: tuple[int, ...]) -> nn.Module:
    """Return the transformer module of encoder `level`, counted from 0, or the identity if that level has none."""
    if level + 1 not in settings.transformer_levels:
        return nn.Identity()
    stride = compute_total_stride(settings.level_strides[: level + 1])
    return TransformerModule(
        channels=settings.widths[level],
        grid=tuple(size // step for size, step in zip(patch, stride, strict=True)),
        width=settings.transformer_width,
        layers=settings.transformer_layers,
        heads=settings.transformer_heads,
        residual=settings.transformer_residual,
    )


class NnUnetFormer(nn.Module):
    """A U-Net that returns a list of logits, finest level first. In evaluation mode, the list has only that level."""

    def __init__(self, settings: NetworkSettings, task: Task, patch: tuple[int, ...]) -> None:
        super().__init__()
        widths = settings.widths
        strides = settings.level_strides
        kernels = settings.level_kernels
        self.encoder = nn.ModuleList(
            nn.Sequential(
                ConvBlock(in_channels, width, settings, kernel, stride), ConvBlock(width, width, settings, kernel)
            )
            for in_channels, width, kernel, stride in zip(
                (len(task.channels), *widths[:-1]), widths, kernels, strides, strict=True
            )
        )
        self.transformers = nn.ModuleList(_build_transformer(settings, level, patch) for level in range(len(widths)))
        decoder_widths = [width // 2 if settings.halve_decoder else width for width in widths[:-1]]
        upsampled_widths = (*decoder_widths[1:], widths[-1])
        self.decoder = nn.ModuleList(
            DecoderLevel(
                upsampled_widths[level],
                widths[level],
                decoder_widths[level],
                settings,
                kernels[level],
                strides[level + 1],
            )
            for level in range(len(decoder_widths))
        )
        # If the first level is strided, its head upsamples the logits to the input resolution.
        blocks = [strides[0], *[(1, 1, 1)] * (settings.outputs - 1)]
        self.heads = nn.ModuleList(
            Head(width, task.output_channel_count, block, bias=settings.initial_logit is not None)
            for width, block in zip(decoder_widths, blocks, strict=False)
        )
        # Meta tensors have no values, and initializing them costs 2 s of imports.
        if not next(self.parameters()).is_meta:
            self._initialize_weights(settings, task)

    def _initialize_weights(self, settings: NetworkSettings, task: Task) -> None:
        logits = torch.full((task.output_channel_count,), settings.initial_logit or 0.0)
        if not task.overlapping:
            logits[0] = 0  # the background channel
        for module in self.modules():
            if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
                nn.init.kaiming_normal_(module.weight, a=_NEGATIVE_SLOPE)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            if isinstance(module, Head):
                module.initialize_logits(logits)

    def forward(self, features: torch.Tensor) -> list[torch.Tensor]:
        skips = []
        for convolutions, transformer in zip(self.encoder, self.transformers, strict=True):
            # The skip connection bypasses the transformer.
            skips.append(convolutions(features))
            features = transformer(skips[-1])
        skips.pop()
        head_count = len(self.heads) if self.training else 1
        logits: list[torch.Tensor] = []
        for level in reversed(range(len(self.decoder))):
            features = self.decoder[level](features, skips.pop())
            if level < head_count:
                logits.insert(0, self.heads[level](features))
        return logits
