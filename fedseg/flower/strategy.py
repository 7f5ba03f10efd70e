"""Adapts a Flower Strategy to a fedseg algorithm: `algorithm.name=flower:FedMedian`.

The strategy only aggregates. Client selection and local training remain fedseg's.
"""

import functools
import gc
import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as current
from pydantic import Field, create_model, model_validator

from fedseg.algorithms.base import DELTA, Algorithm, LocalRound, ServerState, Update
from fedseg.errors import FedsegError
from fedseg.flower.strategy_round import Arrays, ClientResult, as_parameters, run_legacy_round, run_message_round
from fedseg.flower.strategy_state import restore_state, save_state
from fedseg.support.logging import log
from fedseg.support.plugins import FLOWER_PREFIX, is_plugin, load_plugin
from fedseg.tensors import Tensors

_BUILTIN_STRATEGIES: dict[str, type] = {
    name: getattr(current, name) for name in current.__all__ if name not in ("Result", "Strategy")
} | {"FaultTolerantFedAvg": legacy.FaultTolerantFedAvg}

# These extrapolate beyond the clients' values, which can make a BatchNorm variance negative.
_SERVER_OPTIMIZERS = (
    *(current.FedAdagrad, current.FedAdam, current.FedYogi, current.FedAvgM, current.QFedAvg),
    *(legacy.FedOpt, legacy.FedAvgM, legacy.QFedAvg),
)

# By substring of a class name: why its result would be wrong, or less private than it claims.
_UNSUPPORTED_REASONS = {
    "Xgb": "aggregates decision trees, not neural networks",
    "ClientSide": "requires client-side clipping. Use its ServerSide counterpart",
    "DPFedAvg": "requires client-side clipping. Use DifferentialPrivacyServerSideFixedClipping",
}

# [selection] has already chosen the round's clients, so a strategy must neither sample nor wait for more.
_FULL_PARTICIPATION = {
    **dict.fromkeys(("fraction_train", "fraction_fit"), 1.0),
    **dict.fromkeys(("min_train_nodes", "min_available_nodes", "min_fit_clients", "min_available_clients"), 1),
}
# Constructor parameters that fedseg controls: client selection, evaluation and the message layout.
_RESERVED_PARAMETERS = {
    *_FULL_PARTICIPATION,
    *("fraction_evaluate", "min_evaluate_nodes", "min_evaluate_clients", "accept_failures", "initial_parameters"),
    *("weighted_by_key", "arrayrecord_key", "configrecord_key", "train_loss_key"),
}
_SCALAR_TYPES = {"bool": bool, "int": int, "float": float, "str": str}


class FlowerStrategy(Algorithm):
    """Aggregates the client models with a Flower Strategy. Subclasses add its constructor parameters as fields."""

    with_buffers: bool = True
    """The strategy also aggregates BatchNorm's running statistics. Otherwise they are averaged."""

    strategy_class: ClassVar[type] = current.FedAvg
    takes_initial_parameters: ClassVar[bool] = False

    @model_validator(mode="after")
    def _validate_arguments(self) -> Self:
        try:
            self.build_strategy({})
        except Exception as error:
            raise ValueError(f"the constructor of {self.name} failed: {str(error).rstrip('.')}") from error
        return self

    def adjust_gradients(self, local: LocalRound) -> None:
        """Add the gradient of the proximal term, which Flower's FedProx leaves to the clients."""
        if mu := getattr(self, "proximal_mu", 0):
            for name, gradient in local.gradients().items():
                gradient.add_(local.parameters[name] - local.start[name], alpha=mu)

    def fold(self, updates: Sequence[Update], state: ServerState) -> Tensors:
        """Run one round of the strategy on `updates`, and return the change to the global model."""
        statistics = {name: buffer for name, buffer in state.buffers.items() if buffer.is_floating_point()}
        model = state.parameters | statistics if self.with_buffers else state.parameters
        clients = [update.client for update in updates]
        client_results = (self._build_client_result(update, model) for update in updates)
        arrays = _to_arrays(model)
        run_round = run_message_round if issubclass(self.strategy_class, current.Strategy) else run_legacy_round
        with self._wrap_errors(state.round), freeze_gc():
            # Rebuilt from saved state in every round, so that a resumed run equals an uninterrupted one.
            strategy = self.build_strategy(arrays)
            restore_state(strategy, state.memory)
            result = run_round(strategy, state.round, arrays, clients, client_results)
            state.memory = save_state(strategy, initial=self.build_strategy(arrays))

        if result.ignored_keys and state.round == 1:
            keys = ", ".join(result.ignored_keys)
            log.warning("fedseg runs only the aggregation of %s. Clients ignore its config keys: %s.", self.name, keys)
        for name, value in result.metrics.items():
            state.log(name, value)
        if result.model is not None:
            return self._compute_delta(result.model, model)
        if not is_plugin(self.name):
            raise FedsegError(f"{self.name} returned no model for {len(updates)} clients. See Flower's warning.")
        log.warning("%s returned no model in round %d, so the global model is unchanged.", self.name, state.round)
        return {name: torch.zeros_like(tensor) for name, tensor in model.items()}

    def build_strategy(self, global_model: Arrays) -> Any:
        """Construct the strategy from this algorithm's settings. `global_model` becomes its `initial_parameters`."""
        arguments = self.model_dump(exclude={*FlowerStrategy.model_fields}, exclude_none=True)
        if "strategy" in arguments:  # a wrapper, such as those for differential privacy
            arguments["strategy"] = _disable_sampling(_get_builtin_strategy(arguments["strategy"])())
        if self.takes_initial_parameters:
            arguments["initial_parameters"] = as_parameters(global_model)
        return _disable_sampling(self.strategy_class(**arguments))

    def _build_client_result(self, update: Update, global_model: Tensors) -> ClientResult:
        delta = update.read()[DELTA]
        return ClientResult(
            model=_to_arrays({name: tensor + delta[name] for name, tensor in global_model.items()}),
            example_count=update.cases if self.weighting == "cases" else 1,
            loss=update.losses[-1] if update.losses else None,
        )

    def _compute_delta(self, arrays: Arrays, model: Tensors) -> Tensors:
        """Validate the aggregated `arrays`, and return their difference from the global `model`."""
        if arrays.keys() != model.keys() or any(arrays[name].shape != model[name].shape for name in model):
            raise FedsegError(f"{self.name} returned arrays whose names or shapes do not match the global model.")
        if any(name.endswith("running_var") and (array < 0).any() for name, array in arrays.items()):
            raise FedsegError(f"{self.name} made a BatchNorm variance negative. Set algorithm.with_buffers=false.")
        return {name: torch.tensor(arrays[name]).to(tensor) - tensor for name, tensor in model.items()}

    @contextmanager
    def _wrap_errors(self, round_number: int) -> Iterator[None]:
        """Convert the strategy's exceptions to FedsegError, and suppress Flower's log records below WARNING."""
        flower_log = logging.getLogger("flwr")
        level = flower_log.level
        flower_log.setLevel(logging.WARNING)
        try:
            yield
        except FedsegError:
            raise
        except Exception as error:
            raise FedsegError(f"{self.name} failed in round {round_number}: {type(error).__name__}: {error}") from error
        finally:
            flower_log.setLevel(level)


def build_algorithm_class(name: str) -> type[FlowerStrategy]:
    """Return the algorithm for `name`, which is flower:CLASS or flower:FILE.py:CLASS."""
    strategy_class = load_plugin(name) if is_plugin(name) else _get_builtin_strategy(name.removeprefix(FLOWER_PREFIX))
    if not (isinstance(strategy_class, type) and issubclass(strategy_class, current.Strategy | legacy.Strategy)):
        raise ValueError(f"{name} must be a subclass of Flower's Strategy")
    flower_bases = [base.__name__ for base in strategy_class.__mro__ if base.__module__.startswith("flwr.")]
    for substring, reason in _UNSUPPORTED_REASONS.items():
        if any(substring in base for base in flower_bases):
            raise ValueError(f"{name} is not supported: it {reason}")
    return _create_subclass(strategy_class)


@contextmanager
def freeze_gc() -> Iterator[None]:
    """Exclude existing objects from garbage collection, which some strategies run after each reply, at 0.2 s each."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _get_builtin_strategy(name: str) -> type:
    if name not in _BUILTIN_STRATEGIES:
        names = [key for key in _BUILTIN_STRATEGIES if not any(substring in key for substring in _UNSUPPORTED_REASONS)]
        raise ValueError(f"Flower has no strategy '{name}'. Use {', '.join(names)}, or a plug-in: flower:FILE.py:Class")
    return _BUILTIN_STRATEGIES[name]


@functools.cache
def _create_subclass(strategy_class: type) -> type[FlowerStrategy]:
    """Return a FlowerStrategy with a field for each configurable constructor parameter of `strategy_class`."""
    class_name = strategy_class.__name__
    parameters = _collect_parameters(strategy_class)
    fields: dict[str, Any] = {name: _build_field(value) for name, value in parameters.items() if _is_setting(value)}
    if conflicts := [name for name in fields if name in dir(FlowerStrategy) or name in FlowerStrategy.model_fields]:
        raise ValueError(f"the parameter `{conflicts[0]}` of {class_name} is a reserved attribute name. Rename it")
    fields["with_buffers"] = (bool, not issubclass(strategy_class, _SERVER_OPTIMIZERS))
    algorithm = create_model(class_name, __base__=FlowerStrategy, **fields)
    algorithm.strategy_class = strategy_class
    algorithm.takes_initial_parameters = "initial_parameters" in parameters
    return algorithm


def _collect_parameters(strategy_class: type) -> dict[str, inspect.Parameter]:
    """Return the constructor's named parameters, including those of the base classes that **kwargs may reach."""
    parameters: dict[str, inspect.Parameter] = {}
    constructors = [vars(base)["__init__"] for base in strategy_class.__mro__[:-1] if "__init__" in vars(base)]
    for depth, constructor in enumerate(constructors):
        _, *signature = inspect.signature(constructor).parameters.values()
        for parameter in signature:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                # The subclass may pass an inherited parameter itself, so it is passed only if the user sets it.
                parameters.setdefault(parameter.name, parameter.replace(default=None) if depth else parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature):
            break
    return parameters


def _is_setting(parameter: inspect.Parameter) -> bool:
    """Return whether a user can set `parameter` in a TOML file, which excludes callables and other objects."""
    if parameter.name in _RESERVED_PARAMETERS or "Callable" in str(parameter.annotation):
        return False
    default = parameter.default
    return default is parameter.empty or isinstance(default, bool | int | float | str | list | tuple | None)


def _build_field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """Return the pydantic (type, default) for `parameter`. A wrapped strategy is set by name."""
    if parameter.name == "strategy":
        return str, "FedAvg"
    annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
    field_type = Annotated[_SCALAR_TYPES[annotation], Field(strict=True)] if annotation in _SCALAR_TYPES else Any
    if parameter.default is None:
        return field_type | None, None
    return field_type, ... if parameter.default is parameter.empty else parameter.default


def _disable_sampling(strategy: Any) -> Any:
    for name, value in _FULL_PARTICIPATION.items():
        if hasattr(strategy, name):
            setattr(strategy, name, value)
    return strategy


def _to_arrays(tensors: Tensors) -> Arrays:
    return {name: np.array(tensor.numpy(force=True)) for name, tensor in tensors.items()}
