"""`fedseg federate`: create a federation's CA and a kit for each site, or change its sites."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedseg.config.schema import PrivacySettings
from fedseg.deployment.credentials import create_ca, create_site_key, read_public_key
from fedseg.deployment.registry import (
    CA_CERTIFICATE_FILE,
    SITE_CONFIG_FILE,
    SITE_KEY_FILE,
    SITE_NAME_PATTERN,
    FederationDirectory,
    SiteConfig,
    SiteEntry,
    SiteRegistry,
    split_address,
    write_toml,
)
from fedseg.errors import FedsegError
from fedseg.support.logging import log
from fedseg.support.names import as_tuple, normalize_name


class _SiteArgument(NamedTuple):
    name: str
    public_key: str | None
    evaluation_only: bool


def federate(
    out: str | Path, address: str, sites: str | Sequence[str], unseen: str | Sequence[str] = ()
) -> dict[str, Path]:
    """Create a federation, or change its sites or address. Return each site's kit directory.

    Args:
        out: The federation directory. An existing one keeps its CA, and the keys of the sites that are listed again.
        address: HOST:PORT at which the sites reach the coordinator.
        sites: The training sites. Each is NAME, or NAME=FILE.pub for a site that generates its own key pair.
        unseen: The sites that only evaluate the final model, in the same form.
    """
    directory = FederationDirectory(Path(out).expanduser().absolute())
    split_address(address)
    if not sites:
        raise FedsegError("A federation needs at least one training site. Add one with --site NAME.")
    requested = [_parse_site(text, evaluation_only=False) for text in as_tuple(sites)]
    requested += [_parse_site(text, evaluation_only=True) for text in as_tuple(unseen)]
    is_new = not directory.registry_file.exists()
    if is_new and (directory.path.is_file() or any(directory.path.glob("*"))):
        raise FedsegError(f"{directory.path} exists and contains no federation. Choose a new or empty directory.")
    old_keys = {} if is_new else {site.name: site.public_key for site in directory.read_registry().sites}
    _check_unique_sites([site._replace(public_key=site.public_key or old_keys.get(site.name)) for site in requested])

    directory.path.mkdir(parents=True, exist_ok=True)
    directory.path.chmod(0o700)
    with directory.acquire_lock():
        if is_new:
            create_ca(directory.ca_certificate, directory.ca_key)
        entries = [_write_kit(directory, address, site, old_keys.get(site.name)) for site in requested]
        write_toml(directory.registry_file, SiteRegistry(address=address, sites=entries))
    if (count := sum(not entry.evaluation_only for entry in entries)) < PrivacySettings().least_group:
        options = "--set privacy.secure_aggregation=false"
        if count > 1:
            options += f" or, for a run that sets it too, --set privacy.least_group={count}"
        log.warning("%d training site(s) are too few for secure aggregation. Each must join with %s.", count, options)
    if old_keys:
        log.info("Existing sites keep their key and state. Send them only the new %s.", SITE_CONFIG_FILE)
    for name in sorted(old_keys.keys() - {entry.name for entry in entries}):
        log.warning("Site %s was removed from the federation. Its key is rejected, and runs resume without it.", name)
    return {entry.name: directory.get_kit_directory(entry.name) for entry in entries}


def _write_kit(directory: FederationDirectory, address: str, site: _SiteArgument, old_key: str | None) -> SiteEntry:
    """Write the site's kit and return its registry entry. A key is generated only for a site that has none."""
    kit = directory.get_kit_directory(site.name)
    kit.mkdir(mode=0o700, parents=True, exist_ok=True)
    if site.public_key and site.public_key != old_key:
        (kit / SITE_KEY_FILE).unlink(missing_ok=True)
    public_key = site.public_key or old_key or create_site_key(kit / SITE_KEY_FILE)
    entry = SiteEntry(name=site.name, public_key=public_key, evaluation_only=site.evaluation_only)
    shutil.copyfile(directory.ca_certificate, kit / CA_CERTIFICATE_FILE)
    write_toml(kit / SITE_CONFIG_FILE, SiteConfig(**entry.model_dump(), address=address))
    return entry


def _parse_site(text: str, evaluation_only: bool) -> _SiteArgument:
    """Parse NAME or NAME=FILE.pub."""
    name, has_key, path = text.partition("=")
    if not re.fullmatch(SITE_NAME_PATTERN, name := normalize_name(name)):
        raise FedsegError(f"Invalid site name '{name}'. Use up to 64 letters, digits, spaces, dots and dashes.")
    return _SiteArgument(name, read_public_key(Path(path).expanduser()) if has_key else None, evaluation_only)


def _check_unique_sites(sites: list[_SiteArgument]) -> None:
    """Raise if two of `sites` have the same case-insensitive name or the same public key."""
    name_counts = Counter(site.name.casefold() for site in sites)
    key_counts = Counter(site.public_key for site in sites)
    for site in sites:
        if name_counts[site.name.casefold()] > 1:
            raise FedsegError(f"Site {site.name} is listed twice. Pass each site once, with --site or --unseen.")
        if site.public_key and key_counts[site.public_key] > 1:
            raise FedsegError(f"Site {site.name} has the same public key as another site. Each needs a unique key.")
