"""Export a network as an ONNX graph that maps one patch to its logits."""

import importlib.util
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedseg.errors import FedsegError
from fedseg.exporting.portable import INPUT, OUTPUT, OnnxNetwork, TorchNetwork
from fedseg.models.model_file import METADATA_KEY, Model

OPSET = 18
# Relative to the largest logit. Differences from the order of summation are about 100 times smaller.
_TOLERANCE = 1e-3


def require_onnx() -> None:
    """Raise FedsegError unless the optional ONNX packages are installed."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise FedsegError("fedseg export needs onnx, onnxruntime and onnxscript. Run: pip install 'fedseg[onnx]'")


def write_onnx(model: Model, path: Path) -> None:
    """Write `model` to `path`, and verify on a second random input that ONNX Runtime reproduces PyTorch's logits."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    metadata = model.metadata
    network = TorchNetwork(model)
    shape = (2, 1, len(metadata.task.channels), *metadata.patch)
    trace_input, test_input = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    try:
        # The exporter mishandles the memory layout of fused attention's output.
        with _suppress_exporter_logs(), sdpa_kernel(SDPBackend.MATH):
            program = torch.onnx.export(
                network,
                (trace_input,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        network_name = Path(metadata.network.name).name
        raise FedsegError(f"PyTorch cannot export {network_name} to ONNX: {reason}") from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # the exporter records local file paths
    program.model.metadata_props[METADATA_KEY] = metadata.without_paths().model_dump_json()
    program.save(path)

    with torch.inference_mode():
        expected = network(test_input)
    max_error = float((OnnxNetwork(path)(test_input) - expected).abs().max())
    if not max_error <= _TOLERANCE * float(expected.abs().max()):
        raise FedsegError(
            f"The exported network's logits differ by {max_error:.2g} between ONNX Runtime and PyTorch. "
            "Its forward pass must be deterministic, without control flow that depends on voxel values."
        )


@contextmanager
def _suppress_exporter_logs() -> Iterator[None]:
    """Silence the exporter's messages about skipped operators and deprecations, which a user cannot act on."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
