"""Partition specs: the clients and case counts of a published partition, without its subject lists."""

import tomllib
from pathlib import Path

from pydantic import Field, ValidationError

from fedseg.errors import FedsegError
from fedseg.support.files import list_bundled_files
from fedseg.support.settings import Count, Name, Settings
from fedseg.support.tables import read_text

NO_PARTITION_SPEC = "none"
DEFAULT_PARTITION_SPEC = "fets2021"


class ClientSpec(Settings):
    institution: Name
    cases: Count


class PartitionSpec(Settings):
    """The contents of a TOML file that `data.definition` selects."""

    title: str
    file: str | None = None
    """The name of the release's partition CSV."""
    case_prefix: str | None = None
    unseen_institutions: tuple[Name, ...] = ()
    clients: dict[Name, ClientSpec]
    collections: dict[str, tuple[Name, ...]] = Field(default_factory=dict)
    """The institutions by source collection, which the case ids of earlier releases contain."""

    def has_case_prefix(self, case_id: str) -> bool:
        return self.case_prefix is not None and case_id.lower().startswith(self.case_prefix.lower())

    def get_institution(self, client: str) -> str | None:
        return self.clients[client].institution if client in self.clients else None

    @property
    def unseen_clients(self) -> list[str]:
        return [name for name, client in self.clients.items() if client.institution in self.unseen_institutions]

    @property
    def case_count(self) -> int:
        return sum(client.cases for client in self.clients.values())


def load_partition_spec(name: str) -> PartitionSpec:
    """Load the bundled partition spec `name`, or else the TOML file at the path `name`."""
    bundled_files = list_bundled_files("partitions")
    path = bundled_files.get(name, Path(name))
    if not path.is_file():
        choices = ", ".join([*bundled_files, NO_PARTITION_SPEC])
        raise FedsegError(f"data.definition must be {choices} or an existing TOML file, got '{name}'.")
    try:
        return PartitionSpec.model_validate(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, ValidationError) as error:
        raise FedsegError(f"{path} is not a valid partition definition (data.definition): {error}") from error
