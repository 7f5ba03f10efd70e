"""Serializes a strategy's attributes as tensors and JSON, so that a checkpoint contains them without pickle.

Each value becomes {"kind": ..., "value": ...}. Stateless values, such as functions, stay as the constructor set them.
"""

import inspect
import json
import logging
import random
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays

from fedseg.algorithms.context import AlgorithmState
from fedseg.errors import FedsegError
from fedseg.tensors import Tensors

_STATELESS_TYPES = (type, ModuleType, np.ufunc, np.dtype, torch.dtype, torch.device, PurePath, logging.Logger, Enum)
_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {
    kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict, ArrayRecord, MetricRecord, ConfigRecord)
}


def save_state(strategy: object, initial: object) -> AlgorithmState:
    """Return the state of `strategy`. `initial` is a newly constructed one, like the one `restore_state` receives."""
    tensors: Tensors = {}
    outline = json.dumps(_encode_value(strategy, initial, tensors, type(strategy).__name__))
    return {"outline": torch.frombuffer(bytearray(outline.encode()), dtype=torch.uint8), "tensors": tensors}


def restore_state(strategy: object, state: AlgorithmState) -> None:
    """Load a result of `save_state` into the newly constructed `strategy`. An empty `state` changes nothing."""
    if state:
        outline = json.loads(state["outline"].numpy(force=True).tobytes())
        _decode_value(outline, strategy, state.get("tensors", {}))


def _encode_value(value: Any, initial: Any, tensors: Tensors, path: str) -> dict[str, Any]:
    """Return the JSON node for `value`, and add its arrays to `tensors`.

    `initial` is the same attribute of a new strategy, if any. `path` names the attribute in the error message.
    """
    kind = type(value).__name__

    def add_tensor(tensor: torch.Tensor) -> str:
        key = str(len(tensors))
        tensors[key] = tensor
        return key

    def encode_item(item: Any) -> dict[str, Any]:
        return _encode_value(item, None, tensors, path)

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        key = add_tensor(torch.from_numpy(np.array(value, order="C")))
        return {"kind": "array" if isinstance(value, np.ndarray) else "scalar", "value": key}
    if type(value) in (type(None), bool, int, float, str):
        return {"kind": "plain", "value": value}
    if type(value) is torch.Tensor:
        return {"kind": "tensor", "value": add_tensor(value.detach()), "device": str(value.device)}
    if type(value) is Array:
        return {"kind": "Array", "value": encode_item(value.numpy())}
    if type(value) is Parameters:
        return {"kind": "Parameters", "value": encode_item(parameters_to_ndarrays(value))}
    if type(value) in _SEQUENCES.values() or type(value) is deque:
        return {"kind": kind, "value": list(map(encode_item, value)), "maxlen": getattr(value, "maxlen", None)}
    if type(value) in _MAPPINGS.values() and (type(value) is not defaultdict or type(initial) is defaultdict):
        return {"kind": kind, "value": [(encode_item(key), encode_item(item)) for key, item in value.items()]}

    # The rest is restored into the object that the constructor creates.
    if type(value) is type(initial):
        if isinstance(value, np.random.Generator):
            return {"kind": "Generator", "value": encode_item(value.bit_generator.state)}
        if isinstance(value, random.Random):
            return {"kind": "Random", "value": encode_item(value.getstate())}
        if _is_constant(value, initial):
            return {"kind": "constant", "value": None}
        if hasattr(value, "__dict__") and not callable(value):
            attributes = {
                name: _encode_value(item, getattr(initial, name, None), tensors, f"{path}.{name}")
                for name, item in vars(value).items()
            }
            return {"kind": "object", "value": attributes}
    raise FedsegError(
        f"The strategy attribute {path} has type {kind}, which cannot be saved in a checkpoint. Supported are "
        "numbers, strings, arrays, tensors, Flower's records, and lists and dicts of those."
    )


def _is_constant(value: Any, initial: Any) -> bool:
    """Return whether `value` is stateless and equivalent to `initial`, so that it need not be saved."""
    if isinstance(value, partial):
        return _is_constant(value.func, initial.func)
    if inspect.isfunction(value) or inspect.ismethod(value):
        return value.__code__ is initial.__code__
    return (inspect.isroutine(value) or isinstance(value, _STATELESS_TYPES)) and value == initial


def _decode_value(node: dict[str, Any], initial: Any, tensors: Tensors) -> Any:
    """Return the value that `_encode_value` wrote as `node`. Objects are restored in place, into `initial`."""
    value = node["value"]

    def decode_item(item: dict[str, Any]) -> Any:
        return _decode_value(item, None, tensors)

    match node["kind"]:
        case "plain":
            return value
        case "array":
            return tensors[value].numpy(force=True)
        case "scalar":
            return tensors[value].numpy(force=True)[()]
        case "tensor":
            return tensors[value].to(node["device"])
        case "Array":
            return Array(decode_item(value))
        case "Parameters":
            return ndarrays_to_parameters(decode_item(value))
        case "deque":
            return deque(map(decode_item, value), node["maxlen"])
        case kind if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(decode_item, value))
        case kind if kind in _MAPPINGS:
            items = {decode_item(key): decode_item(item) for key, item in value}
            return defaultdict(initial.default_factory, items) if kind == "defaultdict" else _MAPPINGS[kind](items)
        case "Generator":
            initial.bit_generator.state = decode_item(value)
        case "Random":
            initial.setstate(decode_item(value))
        case "object":
            attributes = {
                name: _decode_value(item, getattr(initial, name, None), tensors) for name, item in value.items()
            }
            vars(initial).clear()
            vars(initial).update(attributes)
    return initial
