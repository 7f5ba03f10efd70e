"""`fedseg status`: the progress of a run, and the sites that are connected to a federation."""

import math
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from fedseg.deployment.registry import FederationDirectory
from fedseg.errors import FedsegError
from fedseg.federation.context import POOLED_CLIENT
from fedseg.federation.state import RoundMetrics
from fedseg.reporting.table import Cell, Table, format_number_cell
from fedseg.runs.directory import RunDirectory
from fedseg.support.files import is_locked

_RECENT_ROUND_COUNT = 50
_PARTICIPATION_COLUMNS = ("Last round", "Missed")


def status(federation: str | Path) -> Table:
    """Return a table of the sites or clients, with the run's progress as its note. Nothing is written.

    Args:
        federation: The directory that `federate` created, or the directory of any run, finished or not.
    """
    path = Path(federation).expanduser()
    if FederationDirectory(path).registry_file.exists():
        return _build_site_table(FederationDirectory(path))
    if RunDirectory(path).record_path.exists():
        return _build_client_table(RunDirectory(path))
    raise FedsegError(f"{path} is neither a run nor a federation directory: it has no run.json or federation.toml.")


def _build_site_table(federation: FederationDirectory) -> Table:
    """Return each site's role, connection state and participation in the run that was served last."""
    registry = federation.read_registry()
    server_status = federation.read_server_status()
    is_served = is_locked(federation.path / ".lock")
    connected = server_status.connected if server_status and is_served else []
    note = "Being served." if is_served else "Not being served."
    rounds = []
    if server_status and (run := RunDirectory(server_status.run)).manifest_path.exists():
        rounds = run.read_rounds()
        note += f" {run.path}: {_describe_progress(run, rounds)}"
    rows = [
        [
            Cell(site.name),
            Cell("unseen" if site.evaluation_only else "training"),
            Cell("yes" if site.name in connected else "no"),
            *_build_participation_cells(site.name, rounds),
        ]
        for site in registry.sites
    ]
    columns = [("", name) for name in ("Site", "Role", "Connected", *_PARTICIPATION_COLUMNS)]
    return Table("sites", f"Sites of {registry.address}", note, columns, rows)


def _build_client_table(run: RunDirectory) -> Table:
    """Return each client's role, case count and participation in `run`."""
    columns = [("", name) for name in ("Client", "Role", "Cases", *_PARTICIPATION_COLUMNS)]
    if not run.manifest_path.exists():
        return Table("clients", str(run.path), f"Training has not started: {run.read_record().status}.", columns, [])
    manifest = run.read_manifest()
    rounds = run.read_rounds()
    is_centralized = run.read_settings()["mode"] == "centralized"
    roles = dict.fromkeys(manifest.list_clients(), "unseen") | dict.fromkeys(manifest.list_clients("train"), "training")
    roles |= {withdrawal.site: "withdrawn" for withdrawal in manifest.absences if withdrawal.is_active}
    rows = [
        [
            Cell(client),
            Cell(role),
            format_number_cell(sum(case.client == client for case in manifest.cases), 0),
            *_build_participation_cells(POOLED_CLIENT if is_centralized and role == "training" else client, rounds),
        ]
        for client, role in roles.items()
    ]
    progress = _describe_progress(run, rounds)
    return Table("clients", str(run.path), progress[0].upper() + progress[1:], columns, rows)


def _build_participation_cells(client: str, rounds: list[RoundMetrics]) -> list[Cell]:
    """Return the last of `rounds` in which `client` trained, and the number of rounds that it missed."""
    last_round = max((metrics.round for metrics in rounds if client in metrics.client_steps), default=None)
    missed_count = sum(client in metrics.missed for metrics in rounds)
    return [format_number_cell(last_round, 0), format_number_cell(missed_count, 0)]


def _describe_progress(run: RunDirectory, rounds: list[RoundMetrics]) -> str:
    """Return the status of `run`, its latest loss and Dice, and its estimated remaining time."""
    record = run.read_record()
    round_count = run.read_settings()["training"]["rounds"]
    # A killed process leaves the status "running" but releases its lock.
    state = "stopped" if record.status == "running" and not is_locked(run.lock_path) else record.status
    sentences = [f"{state}, {len(rounds)} of {round_count} rounds done."]
    if rounds and rounds[-1].loss is not None:
        sentences.append(f"Loss {rounds[-1].loss:.3f}.")
    if validated := [metrics for metrics in rounds if metrics.dice is not None]:
        sentences.append(f"Validation Dice {validated[-1].dice:.3f} in round {validated[-1].round}.")
    if 0 < len(rounds) < round_count:
        seconds = fmean(metrics.seconds for metrics in rounds[-_RECENT_ROUND_COUNT:]) * (round_count - len(rounds))
        sentences.append(f"Estimated training time left: {timedelta(seconds=math.ceil(seconds))}.")
    sentences += [withdrawal.describe(round_count) for withdrawal in record.absences]
    if record.error:
        sentences.append(record.error)
    if state == "finished":
        sentences.append(f"Report: {run.report}")
    elif state != "running":
        sentences.append("Rerun its command to resume it.")
    return " ".join(sentences)
