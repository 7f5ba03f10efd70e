"""The training state apart from tensors: counters, per-round metrics, and the progress of an unfinished round.

Checkpoints and metrics.jsonl store these models, so their field names are part of the file format.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pydantic import BaseModel, Field

from fedseg.federation.messages import TrainReply

SUMS_ENTRY = "sums"
"""The store entry that carries the running sums into and out of a checkpoint."""

# The command line retries a postponed interrupt through SIGALRM.
_INTERRUPT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


class RunCounters(BaseModel):
    """Cumulative totals since the first round."""

    round: int = 0
    gradient_steps: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    simulated_seconds: float = 0.0

    def get_counters(self) -> dict[str, float]:
        """Return the cumulative totals by name, without the fields of a subclass."""
        return self.model_dump(include=set(RunCounters.model_fields))


class TrainingState(RunCounters):
    """What the server carries from one round to the next."""

    first_loss: float | None = None
    last_loss: float | None = None
    client_losses: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    """By client name, its mean training loss in its recent rounds, oldest first."""
    device: str | None = None
    memory_rounds: dict[int, int] = Field(default_factory=dict)
    """By client index, the last round in which its update was accepted. That round's client state is current."""
    unit_velocities: dict[int, float] = Field(default_factory=dict)
    """By client index, its optimizer's momentum buffer if every gradient had been 1. See `compute_step_mass`."""
    ledger_steps: dict[str, int | None] = Field(default_factory=dict)
    """By client name, the last reported step count of its privacy ledger. None if it has missed a round since."""


class RoundMetrics(RunCounters):
    """One line of metrics.jsonl."""

    seconds: float
    loss: float | None
    """The step-weighted mean of the clients' training losses. None under privacy.epsilon."""
    client_loss: dict[str, float]
    client_steps: dict[str, int]
    missed: dict[str, str] = Field(default_factory=dict)
    """The failure reason of each selected client whose update was not accepted."""
    dice: float | None = None
    """The mean validation Dice over cases and regions. None in a round without validation."""
    client_dice: dict[str, float] = Field(default_factory=dict)
    personalised: bool = False
    """Whether validation used each client's personalized model instead of the global model."""
    scalars: dict[str, float] = Field(default_factory=dict)
    """The values that the algorithm logged on the server, and the means of those that it logged on clients."""


class PartialRound(BaseModel):
    """The accepted part of a round in progress.

    A client's previous state is freed as soon as its update is accepted, so the store contains one state per client and
    not two. From then on the round can only be continued, not restarted, and a checkpoint must include this record.
    """

    replies: dict[str, TrainReply] = Field(default_factory=dict)
    """The accepted replies, by client."""
    bytes_up: int = 0
    summed_count: int = 0
    """How many of the round's updates, in client order, are in the running sums and no longer in the store."""
    new_entries: set[str] = Field(default_factory=set)
    """The store entries that the round has produced and still needs."""
    freed_entries: set[str] = Field(default_factory=set)
    """The previous round's entries that `new_entries` have replaced."""
    is_consistent: bool = Field(default=True, exclude=True)
    """False if an exception has aborted a transaction."""

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Change this record together with the tensors that it describes. Interrupts are deferred until the end."""
        with _defer_interrupts():
            self.is_consistent = False
            yield
            self.is_consistent = True


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Record the interrupt signals that arrive inside the block, and raise them again when it ends."""
    received: list[int] = []
    try:
        with ExitStack() as handlers:
            # Python runs signal handlers in the main thread only.
            for number in _INTERRUPT_SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if callable(handler := signal.getsignal(number)):
                    handlers.callback(signal.signal, number, handler)
                    signal.signal(number, lambda signal_number, _: received.append(signal_number))
            yield
    finally:
        for signal_number in received:
            signal.raise_signal(signal_number)
