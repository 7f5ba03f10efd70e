"""One split of a Decathlon task, as links in nnU-Net's raw layout, which both tools read."""

from pathlib import Path

from benchmarks.learning.peer_side import DATASET
from benchmarks.speed.workspace import link_decathlon_cases, list_decathlon_labels

TEST_CASE_INTERVAL = 5


def link_split(task: Path, workspace: Path) -> None:
    """Link a one-channel `task` into `workspace`, with its test cases outside the directory that both tools plan on."""
    labels = list_decathlon_labels(task)
    test_labels = labels[::TEST_CASE_INTERVAL]
    training = [label for label in labels if label not in test_labels]
    for directory, split_labels in ((workspace / "raw" / DATASET, training), (workspace / "held-out", test_labels)):
        link_decathlon_cases(task, split_labels, directory)
