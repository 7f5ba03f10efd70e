"""Server-side aggregation: compute the next global model from the clients' updates."""

from collections.abc import Sequence
from typing import Any, NoReturn

from fedseg.algorithms.base import DELTA, Algorithm, RunningSum, normalize_weights, overrides_hook
from fedseg.algorithms.context import ServerState, Update
from fedseg.errors import FedsegError
from fedseg.tensors import Groups, Tensors, copy_into

BUFFERS = f"{DELTA}/buffers"
"""The name of the sum of the updates' buffers, such as BatchNorm statistics."""


class Aggregator:
    """Adds the clients' updates to weighted running sums, one at a time, and then updates the global model."""

    def __init__(self, algorithm: Algorithm, updates: Sequence[Update], state: ServerState) -> None:
        self._algorithm = algorithm
        self._updates = updates
        self._state = state
        count = len(updates)
        self.sums = {BUFFERS: RunningSum(normalize_weights(update.cases for update in updates), state.buffers, count)}
        if not overrides_hook(algorithm, "fold"):
            self.sums[DELTA] = RunningSum(algorithm.weights(updates), state.parameters, count)
        if overrides_hook(algorithm, "absorb"):
            fractions = [
                update.cases / state.total_cases if algorithm.weighting == "cases" else 1 / state.total_clients
                for update in updates
            ]
            self.sums |= {group: RunningSum(fractions, state.parameters, count) for group in algorithm.also_sends}

    def add(self, groups: Groups) -> None:
        """Add the tensor groups of the next update, in the order of `updates`."""
        for group, running_sum in self.sums.items():
            running_sum.add(groups[DELTA if group == BUFFERS else group])

    def restore_sums(self, sums: Groups, update_count: int) -> None:
        """Continue from `sums`, the checkpointed sums of the first `update_count` updates."""
        for group, running_sum in self.sums.items():
            copy_into(running_sum.tensors, sums.get(group, {}))
            running_sum.update_count = update_count

    def update_global_model(self) -> None:
        """Run the server hooks on the sums, and update the state's parameters and buffers in place."""
        algorithm = self._algorithm
        state = self._state
        sums = {group: running_sum.get_result() for group, running_sum in self.sums.items()}
        buffer_changes = sums.pop(BUFFERS)
        if DELTA in sums:
            delta = sums.pop(DELTA)
        else:
            changes = _validate_changes(algorithm.fold(self._updates, state), state.parameters | state.buffers, "fold")
            delta = {name: change for name, change in changes.items() if name in state.parameters}
            buffer_changes |= {name: change for name, change in changes.items() if name in state.buffers}
        algorithm.absorb(sums, state)
        for name, change in _validate_changes(algorithm.step(delta, state), state.parameters, "step").items():
            state.parameters[name] += change
        for name, change in buffer_changes.items():
            buffer = state.buffers[name]
            buffer += change if buffer.is_floating_point() else change.round().to(buffer.dtype)


def _validate_changes(changes: Tensors, template: Tensors, hook: str) -> Tensors:
    """Return `changes`, the result of `hook`, if it is a dict whose keys are all in `template`."""
    if isinstance(changes, dict) and changes.keys() <= template.keys():
        return changes
    actual = f"the key {min(changes.keys() - template.keys(), key=str)!r}" if isinstance(changes, dict) else None
    raise FedsegError(
        f"The algorithm's `{hook}` must return a dict of tensors with keys from state.parameters, "
        f"got {actual or type(changes).__name__}."
    )


def aggregate_updates(algorithm: Algorithm, updates: Sequence[Update], state: ServerState) -> None:
    """Aggregate all `updates` with `algorithm`, and update the global model in `state` in place."""
    aggregator = Aggregator(algorithm, updates, state)
    for update in updates:
        aggregator.add(update.read())
    aggregator.update_global_model()


def list_summed_groups(algorithm: Algorithm) -> list[str]:
    """Return the keys of `Aggregator.sums` for an algorithm that does not override `fold`."""
    return [BUFFERS, DELTA, *(algorithm.also_sends if overrides_hook(algorithm, "absorb") else ())]


class UpdateUnavailable(BaseException):
    """A hook accessed data that no client has sent. It is no Exception, so a plug-in's `except` cannot hide it."""


class PendingUpdate(Update):
    """The update of a client that has yet to train. Accessing its losses or tensors raises UpdateUnavailable."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("losses", "read", "__dict__"):
            raise UpdateUnavailable
        return super().__getattribute__(name)


def has_static_weights(algorithm: Algorithm) -> bool:
    """Return whether `algorithm` can compute its aggregation weights before the clients train."""
    return not overrides_hook(algorithm, "fold") and not _probe_weights(algorithm, update_class=PendingUpdate)


def requires_individual_updates(algorithm: Algorithm) -> bool:
    """Return whether `algorithm` reads each client's tensors, and not only their weighted sum."""
    return overrides_hook(algorithm, "fold") or isinstance(_probe_weights(algorithm), UpdateUnavailable)


def requires_losses(algorithm: Algorithm) -> bool:
    """Return whether `algorithm` cannot compute its aggregation weights without the clients' training losses."""
    return not _probe_weights(algorithm) and bool(_probe_weights(algorithm, losses=()))


def _probe_weights(
    algorithm: Algorithm, losses: Sequence[float] = (2.0, 1.0), update_class: type[Update] = Update
) -> BaseException | None:
    """Call `algorithm.weights` on dummy updates that have `losses` and no tensors, and return what it raises."""

    def read() -> NoReturn:
        raise UpdateUnavailable

    try:
        algorithm.weights([update_class(client, 1, 1, 1.0, losses, read) for client in "123"])
    except (Exception, UpdateUnavailable) as error:  # a bug in the hook is reported in the first round
        return error
    return None
