"""Select a worker's step implementation: verify each candidate against the plain step, and take the fastest.

All of it runs on a synthetic batch, so it reads no patient's data and spends no privacy budget. The weights are only
read, and the buffers and the random generators are restored.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedseg.algorithms.base import CLIENT_HOOKS, is_built_in, overrides_hook
from fedseg.algorithms.context import Batch
from fedseg.support.devices import autotune_convolutions, seed_global_rngs, time_calls
from fedseg.support.logging import log
from fedseg.support.plugins import FLOWER_PREFIX, is_plugin
from fedseg.tensors import Tensors, clone_tensors, copy_into
from fedseg.training.sampling import allocate_images
from fedseg.training.step_implementations import CompiledStep, GraphStep, PlainStep

# Compilation takes about a minute, and saves a quarter or more of each step.
MIN_TRAINING_SECONDS_TO_COMPILE = 300
_TIMED_STEP_COUNT = 5
# A synthetic batch with partial labels has annotated and pseudo-labeled regions in turn.
_LABEL_WEIGHTS = (1.0, 0.5)
# A tensor may deviate by a multiple of its rounding noise, plus fractions of its own norm and of its group's.
_NOISE_FACTOR = 2
_RELATIVE_TOLERANCES = {"loss": 0.003, "gradients": 0.03, "buffers": 0.01}
_GROUP_TOLERANCE = 1e-3
_FLOAT16_LOSS_SCALE = 2.0**10
# Each network in a process adds a compiled version of the same function, and PyTorch stops at 8 by default.
_RECOMPILE_LIMIT = 256


@dataclass(frozen=True)
class StepResult:
    """The outputs of one forward and backward pass, as float32 tensors by name."""

    loss: Tensors
    gradients: Tensors
    buffers: Tensors


@dataclass(frozen=True)
class StepSelection:
    """The selected implementation, and the measurements behind the choice."""

    step: PlainStep
    seconds: dict[str, float]
    """The duration of one forward and backward pass, by the name of each correct implementation that was timed."""
    rejections: dict[str, str]
    """The reason, by the name of each implementation that failed or was wrong."""


def select_step(plain: PlainStep, batch_count: float, has_partial_labels: bool = False) -> StepSelection:
    """Return the implementation that `runtime.compile` selects for a worker that will train `batch_count` batches."""
    setting = plain.experiment.runtime.compile
    if setting is False or (setting == "auto" and not _supports_automatic_compilation(plain)):
        return StepSelection(plain, {}, {})
    plain.network.train()
    with autotune_convolutions():
        batch = build_synthetic_batch(plain, has_partial_labels)
        plain_seconds = _time_step(plain, batch)
        if setting == "auto" and batch_count * plain_seconds < MIN_TRAINING_SECONDS_TO_COMPILE:
            return StepSelection(plain, {plain.name: plain_seconds}, {})
        log.info("Compiling the training step, which takes a minute or more. runtime.compile=false skips it.")
        selection = _evaluate_candidates(plain, batch, plain_seconds)
    if plain.device_config.device.type == "cuda":
        torch.cuda.empty_cache()
    _log_selection(selection)
    return selection


def _supports_automatic_compilation(plain: PlainStep) -> bool:
    """Return whether runtime.compile=auto may compile. A plug-in's loss is unverified, and may need double backward."""
    algorithm = plain.experiment.algorithm
    has_plugin_loss = not is_built_in(algorithm) and overrides_hook(algorithm, "loss")
    return plain.device_config.device.type == "cuda" and not has_plugin_loss


def _list_candidates(plain: PlainStep) -> Iterator[type[CompiledStep]]:
    """Yield the compiled implementations that are valid for the experiment and device of `plain`."""
    yield CompiledStep
    experiment = plain.experiment
    algorithm = experiment.algorithm
    # A Flower Strategy runs only on the server.
    is_client_plugin = not is_built_in(algorithm) and not algorithm.name.startswith(FLOWER_PREFIX)
    # A graph replays kernels only: it would skip a plug-in's Python code, and miss a tensor that a hook replaced.
    runs_custom_code = (
        is_plugin(experiment.network.name)
        or overrides_hook(algorithm, "loss")
        or (is_client_plugin and any(overrides_hook(algorithm, hook) for hook in CLIENT_HOOKS))
    )
    scales_or_clips_per_patient = plain.device_config.dtype == torch.float16 or experiment.privacy.epsilon
    if plain.device_config.device.type == "cuda" and not runs_custom_code and not scales_or_clips_per_patient:
        yield GraphStep


def _evaluate_candidates(plain: PlainStep, batch: Batch, plain_seconds: float) -> StepSelection:
    """Verify each candidate against `plain` on `batch`, time the correct ones, and select the fastest."""
    reference = run_step(plain, batch)
    perturbed = run_step(plain, perturb_batch(batch, plain.device_config.dtype))
    steps = {} if plain.experiment.runtime.compile is True else {plain.name: plain}
    seconds = {plain.name: plain_seconds}
    rejections = {}
    for candidate_type in _list_candidates(plain):
        if issubclass(candidate_type, GraphStep) and not _has_memory_for_graph(steps.get(CompiledStep.name), batch):
            continue
        try:
            with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT), warnings.catch_warnings(action="ignore"):
                with _preserve_state(plain.network, plain.device_config.device):
                    candidate = candidate_type(plain, batch)
                mismatch = find_mismatch(run_step(candidate, batch), reference, perturbed)
        except Exception as error:  # Inductor needs a C compiler, and Triton a recent GPU
            log.debug("The %s step raised:", candidate_type.name, exc_info=True)
            mismatch = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
        if mismatch:
            rejections[candidate_type.name] = mismatch
        else:
            steps[candidate.name] = candidate
            seconds[candidate.name] = _time_step(candidate, batch)
    fastest = min(steps.values(), key=lambda step: seconds[step.name], default=plain)
    return StepSelection(fastest, seconds, rejections)


def _has_memory_for_graph(compiled: PlainStep | None, batch: Batch) -> bool:
    """Return whether twice a step's peak memory is free: a graph retains its activations even during validation."""
    if compiled is None:
        return False
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info()
    torch.cuda.reset_peak_memory_stats()
    with _preserve_state(compiled.network, compiled.device_config.device):
        compiled.backpropagate(batch)
    return 2 * torch.cuda.max_memory_allocated() < free_bytes


def _log_selection(selection: StepSelection) -> None:
    for name, reason in selection.rejections.items():
        log.warning("The training step implementation '%s' failed verification and is not used: %s", name, reason)
    times = ", ".join(f"{name} {1000 * seconds:.1f} ms" for name, seconds in selection.seconds.items())
    log.info("Forward and backward pass: %s. Training step: %s.", times, selection.step.name)


def build_synthetic_batch(step: PlainStep, has_partial_labels: bool = False) -> Batch:
    """Return smooth random images whose labels follow their first channel, so that the gradients have a signal."""
    task = step.task
    training = step.experiment.training
    generator = torch.Generator().manual_seed(0)
    knots = torch.randn(training.batch, len(task.channels), 6, 6, 6, generator=generator)
    images = functional.interpolate(knots, training.patch, mode="trilinear")
    label_map = torch.bucketize(images[:, :1].contiguous(), torch.linspace(0, 1, len(task.regions)))
    images = 2 * images + 0.5 * torch.randn(images.shape, generator=generator)
    device = step.device_config.device
    label_map = label_map.to(device)
    labels = torch.arange(1, len(task.regions) + 1, device=device).view(-1, 1, 1, 1)
    masks = (label_map >= labels if task.overlapping else label_map == labels).float()
    annotated = (images[:, :1] > -2).float().to(device) if task.has_ignored else None
    label_weights = torch.tensor(np.resize(_LABEL_WEIGHTS, masks.shape[:2]), dtype=torch.float32, device=device)
    images = allocate_images(task, training, device).copy_(images)
    return Batch(images, masks, annotated, label_weights if has_partial_labels else None)


def perturb_batch(batch: Batch, dtype: torch.dtype) -> Batch:
    """Change each voxel by about one rounding error of `dtype`, which makes all later rounding errors independent."""
    # A GPU's float32 convolutions are TF32, with the mantissa of float16.
    epsilon = torch.finfo(torch.float16 if dtype == torch.float32 and batch.scans.is_cuda else dtype).eps
    noise = torch.randn(batch.scans.shape, generator=torch.Generator().manual_seed(1)).to(batch.scans.device)
    return batch._replace(scans=batch.scans.clone().mul_(1 + epsilon * noise))


def run_step(step: PlainStep, batch: Batch) -> StepResult:
    """Run one forward and backward pass, copy its results to the host, and undo its effects."""
    network = step.network
    scale = _FLOAT16_LOSS_SCALE if step.device_config.dtype == torch.float16 else 1.0
    with _preserve_state(network, step.device_config.device):
        loss = step.backpropagate(batch, lambda loss: scale * loss)
        gradients = {name: tensor.grad for name, tensor in network.named_parameters() if tensor.grad is not None}
        groups = ({"loss": loss}, gradients, dict(network.named_buffers()))
        return StepResult(
            *({name: tensor.to("cpu", torch.float32, copy=True) for name, tensor in group.items()} for group in groups)
        )


def find_mismatch(actual: StepResult, reference: StepResult, perturbed: StepResult) -> str | None:
    """Describe the first tensor of `actual` that is farther from `reference` than rounding explains.

    In half precision the gradients of deep layers are largely rounding noise, so no fixed tolerance both accepts a
    correct step and rejects a wrong one. `perturbed`, the reference's result on `perturb_batch`, measures that noise.
    """
    for group_name, expected_group in vars(reference).items():
        actual_group = getattr(actual, group_name)
        group_norm = math.hypot(*(float(tensor.norm()) for tensor in expected_group.values()))
        for name, expected in expected_group.items():
            error = float((actual_group.get(name, 0) - expected).norm())
            noise = float((getattr(perturbed, group_name)[name] - expected).norm())
            tolerance = _NOISE_FACTOR * noise + _GROUP_TOLERANCE * group_norm
            tolerance += _RELATIVE_TOLERANCES[group_name] * float(expected.norm())
            if not error <= tolerance:
                subject = "the loss" if group_name == "loss" else f"'{name}' in the {group_name}"
                return (
                    f"{subject} differs from the reference by {error:.3g} in norm, above the tolerance {tolerance:.3g}."
                )
    return None


def _time_step(step: PlainStep, batch: Batch) -> float:
    """Return the median seconds of a forward and backward pass on `batch`, and undo its effects."""

    def run_iteration() -> None:
        step.backpropagate(batch)
        step.network.zero_grad()

    with _preserve_state(step.network, step.device_config.device):
        return median(time_calls(run_iteration, step.device_config.device, _TIMED_STEP_COUNT))


@contextmanager
def _preserve_state(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Seed the global generators, and afterwards restore them and the buffers, and clear the gradients."""
    buffers = clone_tensors(dict(network.named_buffers()))
    try:
        with seed_global_rngs(0, device):
            yield
    finally:
        network.zero_grad()
        copy_into(dict(network.named_buffers()), buffers)
