"""Migrate the run directories, results and splits that earlier versions wrote."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from fedseg.migrations.model import FORMAT_1_TASK
from fedseg.support.files import restrict_to_owner

_FORMAT_2_RULE_NAMES = ("release_visit", "final_visit")


def migrate_permissions(run_path: Path) -> None:
    """Restrict an existing run directory to its owner. Version 0.2.0 created it with the umask's permissions."""
    if (run_path / "run.json").exists():
        restrict_to_owner(run_path)


def get_config_overrides(planned_settings: Mapping[str, object]) -> dict[str, object]:
    """Return the overrides that undo `planned_settings` which only an earlier planner chose.

    That planner enabled connected-component filtering, which now runs on request only.
    """
    return {"evaluation.island_share": 0.0} if "evaluation.island_share" in planned_settings else {}


def has_per_seed_split(settings: Mapping[str, Any]) -> bool:
    """Return whether the run with these config.toml `settings` split its cases by its own seed, as in a 0.1 study."""
    return "split_seed" not in settings["data"]


def rebuild_format_1_state(
    steps_by_round: Iterable[Mapping[int, int]], advance_velocity: Callable[[int, int, float], float]
) -> tuple[dict[int, int], dict[int, float]]:
    """Return each client's last round and unit velocity, which a format 1 checkpoint does not store.

    Args:
        steps_by_round: The step counts by client index, for every round from round 1.
        advance_velocity: Maps (round number, step count, velocity) to the velocity after that round.
    """
    last_rounds: dict[int, int] = {}
    velocities: dict[int, float] = {}
    for round_number, client_steps in enumerate(steps_by_round, start=1):
        for index, step_count in client_steps.items():
            last_rounds[index] = round_number
            velocities[index] = advance_velocity(round_number, step_count, velocities.get(index, 0.0))
    return last_rounds, velocities


def matches_format_1_run(metadata: Mapping[str, Any], record: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Return whether a model's `metadata` agrees with a format 1 run's run.json `record` and config.toml `settings`.

    Format 1 has no provenance hash, so only this agreement identifies the run that trained a model.
    """
    network, run_network = (
        fields["network"] | {"name": Path(fields["network"]["name"]).name} for fields in (metadata, settings)
    )
    return bool(
        record["format"] == 1
        and metadata["trained_on"] == record["cohort"]
        and network | run_network == network
        and metadata["patch"] == settings["training"]["patch"]
        and metadata["spacing"] == settings["data"]["spacing"]
    )


def migrate_slice_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the `fields` of a stored overlay slice. Format 1 stored neither "labels" nor "channel"."""
    return {"labels": FORMAT_1_TASK.labels, "channel": FORMAT_1_TASK.channel_names[-1]} | fields


def migrate_means_row(row: dict[str, str]) -> dict[str, str]:
    """Return a `row` of means.csv with "scored_cases". Format 2 lacks that column, since it scored every case."""
    return {"scored_cases": row["cases"]} | row


def select_format_2_rules(rules: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Disable the patient `rules` (patterns by name) that format 2 lacked. A remote site stores no patient ids."""
    return {name: patterns if name in _FORMAT_2_RULE_NAMES else () for name, patterns in rules.items()}


def restore_patients(
    patients: Mapping[str, str], stored_patients: Mapping[str, str], explicit_ids: Collection[str]
) -> dict[str, str]:
    """Return `patients`, by case id, with the inferred ones replaced by `stored_patients` from the run's manifest.

    The cases in `explicit_ids` have their patient in a CSV file, and keep it.
    """
    return {
        case_id: patient if case_id in explicit_ids else stored_patients.get(case_id) or patient
        for case_id, patient in patients.items()
    }


def has_seeded_fold(stored_splits: Mapping[str, str], seeded_splits: Mapping[str, str]) -> bool:
    """Return whether a run's `stored_splits`, by case id, are a seeded fold. Format 2 ignored splits_final.json."""
    return stored_splits == seeded_splits
