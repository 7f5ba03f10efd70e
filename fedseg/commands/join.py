"""`fedseg join`: participate in a federation as one site."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedseg.commands.check import check_cohort
from fedseg.config import Overrides
from fedseg.config.loading import parse_overrides
from fedseg.deployment.credentials import derive_public_key
from fedseg.deployment.registry import CA_CERTIFICATE_FILE, SITE_KEY_FILE, read_site_config
from fedseg.deployment.site import Site
from fedseg.deployment.site_policy import read_pinned_fingerprints
from fedseg.deployment.site_records import ALIASES_FILE, AUDIT_LOG_FILE
from fedseg.errors import FedsegError, ValidationErrors
from fedseg.federation.keys import compute_key_fingerprint
from fedseg.flower.supernode import run_site_client
from fedseg.migrations.site import restrict_run_directories
from fedseg.runs.directory import RunDirectory
from fedseg.support.devices import count_usable_gpus
from fedseg.support.logging import log
from fedseg.support.names import as_tuple


def join(
    kit: str | Path,
    data: str | Path,
    out: str | Path | None = None,
    overrides: Overrides = (),
    *,
    key: str | Path | None = None,
    trust: str | Sequence[str] = (),
    peers: str | Sequence[str] = (),
) -> Path:
    """Check the data, then execute the coordinator's requests until its run ends. Return the final model's path.

    Args:
        kit: The directory that the coordinator sent.
        data: The directory with this site's cases.
        out: The directory for this site's client state, logs and models. The default is KIT/runs.
        overrides: This site's settings: hardware, cache, label scheme, partition and privacy policy.
        key: The site's private key file, if it is not in the kit.
        trust: FILE.py:NAME of each plug-in that the experiment may use.
        peers: Fingerprints of the only peer keys to accept for secure aggregation, or text files that list them.
    """
    kit = Path(kit).expanduser().absolute()
    config = read_site_config(kit)
    key = Path(key or kit / SITE_KEY_FILE).expanduser().absolute()
    if not key.is_file():
        raise FedsegError(f"The private key {key} does not exist. Pass this site's key file with --key.")
    if derive_public_key(key) != config.public_key:
        raise FedsegError(f"{key} does not match the public key that is registered for site {config.name}.")
    output = RunDirectory(Path(out or kit / "runs").expanduser().absolute())
    fingerprints = read_pinned_fingerprints(as_tuple(peers))
    settings = parse_overrides(overrides)
    site = Site(config, key.read_bytes(), Path(data).expanduser(), output.path, settings, as_tuple(trust), fingerprints)
    site.policy.check_epsilon_feasible()
    count_usable_gpus(site.policy.settings.runtime.device)  # raises if the device is unavailable
    cohort = site.load_cohort(site.policy.settings, trains=not config.evaluation_only)
    has_runs = any(output.path.glob(f"*/{ALIASES_FILE}"))
    check_result = check_cohort(replace(cohort, is_resumed=has_runs), require_labels=True)
    if check_result.problems:
        raise ValidationErrors(check_result.problems)

    with output.acquire_lock(), output.log_to_file():
        restrict_run_directories(output.path)
        log.info("Site %s passed the data check: %s.", config.name, check_result.cohort)
        log.info("The fingerprint of its key is %s.", compute_key_fingerprint(config.public_key))
        disclosures = "".join(f"\n  - {line}" for line in site.policy.describe_disclosures())
        log.info("This site will send to %s:%s", config.address, disclosures)
        log.info("Scans, labels, case ids and paths are never sent. Audit log: %s", output.path / AUDIT_LOG_FILE)
        run_site_client(site, config.address, kit / CA_CERTIFICATE_FILE, key, output.path / "supernode")
    assert site.final_model_path
    return site.final_model_path
