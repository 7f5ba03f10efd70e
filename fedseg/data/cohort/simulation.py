"""Simulate heterogeneous sites on a complete data set: hide labels and channels, and add label noise, by client."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fedseg.data.case import LabelNoise
from fedseg.data.cohort.assignment import AssignedCase
from fedseg.data.config import DataSettings
from fedseg.errors import FedsegError
from fedseg.support.names import casefold_id, get_natural_sort_key, normalize_name
from fedseg.support.seeding import derive_seed
from fedseg.tasks.supervision import parse_names
from fedseg.tasks.task import Task


def simulate_heterogeneity(
    members: Sequence[AssignedCase], task: Task, settings: DataSettings, seed: int
) -> list[AssignedCase]:
    """Apply the simulation settings to `members`, except to unseen cases, which keep their full ground truth."""
    clients = sorted({member.client for member in members if member.split != "unseen"}, key=get_natural_sort_key)
    hidden_regions = _select_hidden_regions(clients, task, settings)
    hidden_channels = _parse_entries("hidden_channels", settings.hidden_channels, clients, task.channel_names)
    noisy_clients = {_resolve_client("noisy_clients", name, clients) for name in settings.noisy_clients or ()}
    simulated = []
    for member in members:
        case, client = member.case, member.client
        if member.split != "unseen":
            supervision = case.supervision.without(
                task, regions=hidden_regions[client], channels=hidden_channels[client]
            )
            if not supervision.list_present_channels(task):
                raise FedsegError(f"data.hidden_channels hides every channel of {case.id} at {client}. Keep one.")
            noise = LabelNoise(settings.label_noise_mm, derive_seed(seed, "label noise", case.id))
            case = replace(case, supervision=supervision, label_noise=noise if client in noisy_clients else None)
            is_hidden = bool(hidden_regions[client]) and supervision.is_unlabeled(task)
            member = replace(member, case=case, is_labeled=member.is_labeled and not is_hidden)
        simulated.append(member)
    return simulated


def describe_simulation(settings: DataSettings) -> str:
    """Return the phrase that qualifies the results of a simulation, or "" if `settings` simulate nothing."""
    phrases = [
        (settings.hidden_labels or settings.labels_per_client, "partial labels"),
        (settings.hidden_channels, "missing channels"),
        (settings.unlabeled_clients, "unlabeled clients"),
        (settings.noisy_clients, "label noise"),
    ]
    simulated = [phrase for value, phrase in phrases if value]
    return f"simulated {' + '.join(simulated)}" if simulated else ""


def _select_hidden_regions(clients: list[str], task: Task, settings: DataSettings) -> dict[str, set[str]]:
    """Return the names of the regions to hide, by client."""
    regions = task.region_names
    hidden = _parse_entries("hidden_labels", settings.hidden_labels, clients, dict.fromkeys((*regions, *task.labels)))
    for names in hidden.values():
        labels = names.difference(regions)
        names.update(region.name for region in task.regions if labels.intersection(region.labels))
    unlabeled = {_resolve_client("unlabeled_clients", name, clients) for name in settings.unlabeled_clients or ()}
    for client in unlabeled:
        hidden[client].update(regions)
    if count := settings.labels_per_client:
        for index, client in enumerate(client for client in clients if client not in unlabeled):
            kept = {regions[(index * count + offset) % len(regions)] for offset in range(count)}
            hidden[client].update(set(regions) - kept)
    return hidden


def _parse_entries(
    key: str, entries: Sequence[str] | None, clients: list[str], valid_names: Collection[str]
) -> dict[str, set[str]]:
    """Parse the "CLIENT:NAME;NAME" `entries` of the setting data.`key`. Return the names of each of `clients`."""
    names: dict[str, set[str]] = {client: set() for client in clients}
    for entry in entries or ():
        client, separator, text = entry.rpartition(":")
        if not separator:
            example = f"{clients[0]}:{next(iter(valid_names))}" if clients else "CLIENT:NAME"
            raise FedsegError(f"data.{key} contains '{entry}', but needs a client and names, such as \"{example}\".")
        names[_resolve_client(key, client, clients)].update(parse_names(text, valid_names, f"data.{key}"))
    return names


def _resolve_client(key: str, name: str, clients: list[str]) -> str:
    """Return `name` from the setting data.`key` as it is spelled in `clients`."""
    for client in clients:
        if casefold_id(client) == casefold_id(normalize_name(name)):
            return client
    raise FedsegError(f"data.{key} names the client '{name}', but the clients that train are {', '.join(clients)}.")
