"""Dice plus weighted cross-entropy at every supervised level: equations 4 to 8 of Guo et al. 2023.

With partial labels it is the marginal loss (Shi et al. 2021), plus the weighted loss on any pseudo-labels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from fedseg.algorithms import Batch

_SMOOTHING = 1e-5


@dataclass(frozen=True)
class SegmentationLoss:
    """The sum of soft Dice loss and cross-entropy, with deep supervision. Unannotated voxels are ignored."""

    region_weights: torch.Tensor
    """The cross-entropy weight of each region's foreground voxels."""
    overlapping: bool
    """Whether each region has a sigmoid. Otherwise they share a softmax whose first channel is the background."""
    batch_dice: bool
    """Whether Dice is computed over the entire batch, and not per sample."""

    def __call__(self, logits: Sequence[torch.Tensor], batch: Batch) -> torch.Tensor:
        """Return the loss of `logits`, which has one tensor per level, finest first. Level k has weight 2^-k."""
        weights = [0.5**level for level in range(len(logits))]
        total = batch.masks.new_zeros(())
        for weight, level_logits in zip(weights, logits, strict=True):
            # Sums over a patch overflow half precision.
            total = total + weight * self._compute_level_loss(level_logits.float().contiguous(), batch)
        return total / sum(weights)

    def _compute_level_loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        targets = _resize_to_logits(batch.masks, logits)
        annotated = None if batch.annotated is None else _resize_to_logits(batch.annotated, logits)
        weights = self.region_weights.view(-1, 1, 1, 1)
        label_weights = None if batch.label_weights is None else batch.label_weights[:, :, None, None, None]
        if self.overlapping:
            scales = annotated
            if label_weights is not None:
                # The mean is over the supervised regions, so that the gradient does not shrink with their number.
                scales = label_weights / label_weights.mean().clamp(min=_SMOOTHING)
                scales = scales if annotated is None else scales * annotated
            cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, scales, pos_weight=weights)
            probabilities = logits.sigmoid()
        else:
            background = (1 - targets.sum(dim=1, keepdim=True)).clamp(min=0)
            weighted_targets = torch.cat([background, weights * targets], dim=1)
            log_probabilities = logits.log_softmax(dim=1)
            voxel_losses = -(weighted_targets * log_probabilities).sum(dim=1, keepdim=True)
            if label_weights is not None:
                marginal_losses = _compute_marginal_losses(log_probabilities, targets, weights, label_weights == 1)
                voxel_losses = marginal_losses.lerp(voxel_losses, label_weights.amin(dim=1, keepdim=True))
            cross_entropy = (voxel_losses if annotated is None else annotated * voxel_losses).mean()
            probabilities = log_probabilities[:, 1:].exp()
        if annotated is not None:
            cross_entropy = cross_entropy / annotated.mean().clamp(min=_SMOOTHING)
            probabilities = probabilities * annotated
            targets = targets * annotated
        if label_weights is None:
            return 1 - _compute_soft_dice(probabilities, targets, self.batch_dice).mean() + cross_entropy
        return _compute_weighted_dice_loss(probabilities, targets, label_weights, self.batch_dice) + cross_entropy


def _compute_marginal_losses(
    log_probabilities: torch.Tensor, targets: torch.Tensor, region_weights: torch.Tensor, is_annotated: torch.Tensor
) -> torch.Tensor:
    """Return each voxel's cross-entropy, with the background and all unannotated regions merged into one class."""
    targets = targets * is_annotated
    is_excluded = functional.pad(is_annotated, (0, 0, 0, 0, 0, 0, 1, 0))  # the background is never excluded
    merged_log_probability = log_probabilities.masked_fill(is_excluded, -math.inf).logsumexp(dim=1, keepdim=True)
    merged_target = (1 - targets.sum(dim=1, keepdim=True)).clamp(min=0)
    region_terms = (region_weights * targets * log_probabilities[:, 1:]).sum(dim=1, keepdim=True)
    return -region_terms - merged_target * merged_log_probability


def _compute_weighted_dice_loss(
    probabilities: torch.Tensor, targets: torch.Tensor, label_weights: torch.Tensor, batch_dice: bool
) -> torch.Tensor:
    """Return the mean of 1 minus soft Dice, weighted by the (B, regions, 1, 1, 1) `label_weights`."""
    dice = _compute_soft_dice(probabilities, targets, batch_dice, label_weights)
    weights = label_weights.flatten(1).amax(dim=0) if batch_dice else label_weights.flatten(1)
    return (weights * (1 - dice)).sum() / weights.sum().clamp(min=_SMOOTHING)


def _compute_soft_dice(
    probabilities: torch.Tensor, targets: torch.Tensor, batch_dice: bool, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the soft Dice of (B, regions, D, H, W) tensors, by region if `batch_dice`, and else by sample too."""
    # This equals MONAI's DiceLoss, but importing MONAI would add 3 s to every worker's start.
    axes = (0, 2, 3, 4) if batch_dice else (2, 3, 4)
    if weights is not None:
        probabilities = weights * probabilities
    intersection = (probabilities * targets).sum(axes)
    if weights is not None:
        targets = weights * targets
    return (2 * intersection + _SMOOTHING) / (probabilities.sum(axes) + targets.sum(axes) + _SMOOTHING)


def _resize_to_logits(mask: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Resize `mask` to the spatial shape of `logits` by nearest-neighbor interpolation."""
    if mask.shape[2:] == logits.shape[2:]:
        return mask
    return functional.interpolate(mask, logits.shape[2:], mode="nearest-exact")
