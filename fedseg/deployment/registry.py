"""The coordinator's federation directory, with the site registry and each site's kit."""

import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import tomli_w
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from fedseg.errors import FedsegError
from fedseg.support.files import write_text
from fedseg.support.settings import Settings
from fedseg.support.tables import read_text

CA_CERTIFICATE_FILE = "authority.crt"
SITE_CONFIG_FILE = "site.toml"
SITE_KEY_FILE = "site.key"
SITE_NAME_PATTERN = r"^\w[\w .-]{0,63}$"

_LOCK_TIMEOUT_SECONDS = 2


class SiteEntry(Settings):
    """A registered site."""

    name: Annotated[str, Field(pattern=SITE_NAME_PATTERN)]
    public_key: str
    evaluation_only: bool


class SiteRegistry(Settings):
    """The content of federation.toml: the coordinator's address and all registered sites."""

    format: Literal[1] = 1
    address: str
    sites: list[SiteEntry]

    def validate_unseen_sites(self, unseen_sites: Collection[str]) -> None:
        """Raise if one of `unseen_sites` has a training kit, with which it would reject the final evaluation."""
        if names := [site.name for site in self.sites if site.name in unseen_sites and not site.evaluation_only]:
            raise FedsegError(
                f"data.unseen_institutions contains {', '.join(names)}, registered as training site(s). Rerun "
                f"`fedseg federate` with --unseen {names[0]}, and send that site its new {SITE_CONFIG_FILE}."
            )


class SiteConfig(SiteEntry):
    """The content of a kit's site.toml: the site's entry and the coordinator's address."""

    format: Literal[1] = 1
    address: str


class ServerStatus(BaseModel):
    """The run directory and connected sites, which `fedseg serve` writes for `fedseg status`."""

    run: Path
    connected: list[str]


@dataclass(frozen=True)
class FederationDirectory:
    """The paths and files in the directory that `fedseg federate` creates."""

    path: Path

    @property
    def registry_file(self) -> Path:
        return self.path / "federation.toml"

    @property
    def ca_certificate(self) -> Path:
        return self.path / CA_CERTIFICATE_FILE

    @property
    def ca_key(self) -> Path:
        return self.path / "authority.key"

    @property
    def server_directory(self) -> Path:
        """The certificate, settings and logs of the SuperLink and Caddy."""
        return self.path / "serving"

    def get_kit_directory(self, site: str) -> Path:
        return self.path / "kits" / site

    def read_registry(self) -> SiteRegistry:
        return _read_toml(self.registry_file, SiteRegistry, "Create a federation directory with `fedseg federate`.")

    def read_server_status(self) -> ServerStatus | None:
        path = self.server_directory / "status.json"
        return ServerStatus.model_validate_json(path.read_bytes()) if path.exists() else None

    def write_server_status(self, run_directory: Path, connected_sites: list[str]) -> None:
        status = ServerStatus(run=run_directory, connected=connected_sites)
        write_text(self.server_directory / "status.json", status.model_dump_json())

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other `fedseg serve` and `fedseg federate` commands from this directory."""
        try:
            lock = FileLock(self.path / ".lock").acquire(_LOCK_TIMEOUT_SECONDS)
        except Timeout as error:
            raise FedsegError(f"{self.path} is locked by a running `fedseg serve`. Stop that command first.") from error
        with lock:
            yield


def read_site_config(kit_directory: Path) -> SiteConfig:
    return _read_toml(kit_directory / SITE_CONFIG_FILE, SiteConfig, "Pass the kit that the coordinator sent.")


def write_toml(path: Path, record: SiteRegistry | SiteConfig) -> None:
    write_text(path, tomli_w.dumps(record.model_dump()))


def split_address(address: str) -> tuple[str, int]:
    """Validate `address` as HOST:PORT, and return both parts."""
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and not set(address) & set(" @"):
            return parts.hostname, parts.port
    raise FedsegError(f"Invalid address '{address}': expected HOST:PORT, such as fl.example.org:8443.")


def _read_toml[T: Settings](path: Path, schema: type[T], missing_hint: str) -> T:
    if not path.is_file():
        raise FedsegError(f"{path.parent} contains no {path.name}. {missing_hint}")
    try:
        return schema.model_validate(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, ValidationError) as error:
        raise FedsegError(f"{path} is corrupt or was written by a newer `fedseg federate`: {error}") from error
