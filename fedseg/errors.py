"""Errors that a user can act on."""

import re
from collections.abc import Iterable


class FedsegError(Exception):
    """An error whose message gives the cause and the fix. The command line prints it without a traceback."""


class ValidationErrors(FedsegError):
    """All problems found in one validation pass, so that the user can fix them together."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(problems)
        bullets = "".join(f"\n  - {problem}" for problem in self.problems)
        super().__init__(self.problems[0] if len(self.problems) == 1 else f"{len(self.problems)} problems:{bullets}")


class CaseOutOfMemoryError(FedsegError):
    """A MemoryError while processing one case. The other cases can continue."""

    def __init__(self, case: object) -> None:
        super().__init__(
            f"{case}: this machine ran out of memory while processing the case. Crop or resample its scans, or use a "
            "machine with more RAM."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a MemoryError, or one of PyTorch's device-specific allocation failures."""
    return isinstance(error, MemoryError) or bool(re.search("out of memory|can't allocate|ALLOC.*_FAILED", str(error)))


def list_problems(error: FedsegError) -> list[str]:
    """Return one message for each problem that `error` reports."""
    return error.problems if isinstance(error, ValidationErrors) else [str(error)]
