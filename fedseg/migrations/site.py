"""The run directories that fedseg 0.1 and 0.2.0 left in a site's output directory."""

from pathlib import Path

from fedseg.support.files import restrict_to_owner

# These versions wrote no history.json. Any of these files shows that a run has trained or evaluated.
_OUTPUT_PATTERNS = ("checkpoints/client-*", "checkpoints/[0-9]*", "model.safetensors", "evaluation")


def is_legacy_run(run_directory: Path) -> bool:
    """Return whether fedseg 0.2.0 or earlier prepared the run, and so sent its data checksum to the coordinator."""
    return (run_directory / "aliases.csv").exists() and not (run_directory / "data-checksum.txt").exists()


def has_used_patients(run_directory: Path) -> bool:
    """Return whether a run that history.json does not list has trained or evaluated."""
    return any(any(run_directory.glob(pattern)) for pattern in _OUTPUT_PATTERNS)


def migrate_client_state(state_path: Path, round_number: int) -> None:
    """If `state_path` is missing, move the format-1 client state of `round_number` there."""
    format_1_path = state_path.with_stem(f"{round_number:06d}")
    if not state_path.exists() and format_1_path.exists():
        format_1_path.rename(state_path)


def restrict_run_directories(output_directory: Path) -> None:
    """Remove group and other permissions from run directories, which 0.2.0 created with the umask."""
    for aliases_path in output_directory.glob("*/aliases.csv"):
        restrict_to_owner(aliases_path.parent)
