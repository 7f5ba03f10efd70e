"""A client's on-disk count of its DP-SGD steps. It is outside the checkpoints, so resuming cannot roll it back."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from pydantic import BaseModel, NonNegativeInt, ValidationError

from fedseg.errors import FedsegError
from fedseg.support.files import flush_to_disk, write_text
from fedseg.training.dp_sgd import PrivacyBudget

LEDGER_DIRECTORY = "privacy"
_NEW_RUN_HINT = "start a run in a new directory, which spends a separate privacy budget."


class PrivacyAccount(BaseModel):
    """The content of a ledger file."""

    budget: PrivacyBudget
    steps: NonNegativeInt = 0
    """All steps that were ever reserved, whether or not the server accepted their update."""


@dataclass(frozen=True)
class PrivacyLedger:
    """The ledger file of one client in one run."""

    path: Path

    @classmethod
    def from_run_directory(cls, run_directory: Path, client: str) -> PrivacyLedger:
        return cls(run_directory / LEDGER_DIRECTORY / f"ledger-{quote(client, safe='')}.json")

    @classmethod
    def find_all(cls, run_directory: Path) -> list[PrivacyLedger]:
        """Return the ledgers of all clients that have one in `run_directory`."""
        return [cls(path) for path in (run_directory / LEDGER_DIRECTORY).glob("ledger-*.json")]

    def read_account(self) -> PrivacyAccount | None:
        """Return the ledger's content, or None if the file does not exist."""
        try:
            return PrivacyAccount.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise self._build_unreadable_error("corrupt") from error

    def read_step_count(self) -> int:
        """Return the number of DP-SGD steps spent so far."""
        account = self.read_account()
        return account.steps if account else 0

    def reserve_steps(self, budget: PrivacyBudget, step_count: int, has_trained: bool) -> int:
        """Record up to `step_count` steps as spent on disk, as far as `budget` allows, and return their number.

        If the client `has_trained` before, a missing ledger is an error.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # A worker that timed out may still be running beside its replacement.
        with FileLock(self.path.with_suffix(".lock")):
            account = self.read_account()
            if account is None and has_trained:
                raise self._build_unreadable_error("missing")
            account = account or PrivacyAccount(budget=budget)
            if account.budget != budget:
                raise FedsegError(
                    f"The privacy ledger {self.path} records {account.steps} step(s) under other settings: "
                    f"{account.budget}. Restore those settings, or {_NEW_RUN_HINT}"
                )
            reserved_count = max(min(step_count, budget.steps - account.steps), 0)
            account.steps += reserved_count
            write_text(self.path, account.model_dump_json(indent=2) + "\n")
            for directory in self.path.parents[:2]:
                flush_to_disk(directory)
        return reserved_count

    def _build_unreadable_error(self, condition: str) -> FedsegError:
        return FedsegError(
            f"The privacy ledger {self.path} is {condition}, so it is unknown how much of privacy.epsilon this client "
            f"has spent. Restore the file, or {_NEW_RUN_HINT}"
        )
