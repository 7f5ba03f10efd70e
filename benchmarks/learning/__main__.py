"""CPU time until the held-out Dice reaches a target: nnU-Net with its own plan, and fedseg's `quick`.

python -m benchmarks.learning Task04_Hippocampus WORKSPACE --peers .peers

Each tool runs on one thread and its own default schedule. Starting, planning and preprocessing count, and scoring
does not. A tool that has trained in WORKSPACE is not trained again.
"""

import argparse
import bisect
import functools
import json
import sys
from pathlib import Path
from typing import Any

import fedseg
from benchmarks.learning.split import link_split
from benchmarks.speed.runner import ONE_THREAD, Runner, parse_result

TARGET_DICE = 0.85
MAX_SECONDS = 1800
TARGET_RATIO = 20

Checkpoint = dict[str, Any]


def call_tool(runner: Runner, tool: str, function_name: str, *arguments: object) -> Any:
    python = sys.executable if tool == "fedseg" else runner.peers / "bin/python"
    command = [
        python,
        "-m",
        f"benchmarks.learning.{tool}_side",
        function_name,
        runner.workspace,
        *map(json.dumps, arguments),
    ]
    return parse_result(runner.run_command(*command, environment=ONE_THREAD))


def train_once(runner: Runner, tool: str, *arguments: object) -> list[Checkpoint]:
    record = runner.workspace / f"{tool}.json"
    if not record.exists():
        record.write_text(json.dumps(call_tool(runner, tool, "train_model", *arguments)))
    return json.loads(record.read_text())


@functools.cache
def compute_dice(runner: Runner, tool: str, name: str) -> float:
    """Return the mean Dice over the test cases and regions, by fedseg's scorer for both tools."""
    test_directory = runner.workspace / "held-out"
    masks = runner.workspace / "masks" / Path(name).stem
    if not masks.exists() and tool == "fedseg":
        fedseg.predict(name, test_directory, masks)
    elif not masks.exists():
        call_tool(runner, tool, "predict_test_cases", name, str(masks))
    sheet = fedseg.score(masks, test_directory, masks.with_suffix(".csv"))
    return float(sheet.to_frame()["dice"].mean())


def describe_checkpoint(runner: Runner, tool: str, checkpoint: Checkpoint) -> str:
    return f"Dice {compute_dice(runner, tool, checkpoint['name']):.3f} after {checkpoint['seconds']:.0f} s"


def print_progress(runner: Runner, tool: str, checkpoint: Checkpoint, final_checkpoint: Checkpoint) -> None:
    first, last = (describe_checkpoint(runner, tool, entry) for entry in (checkpoint, final_checkpoint))
    print(f"{tool}: {first}; at the end, {last}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a Decathlon task with one channel")
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    arguments = parser.parse_args()
    runner = Runner(arguments.data, None, arguments.peers.absolute(), arguments.workspace.absolute())
    link_split(runner.data, runner.workspace)

    fedseg_checkpoints = train_once(runner, "fedseg")
    reached = next(
        (
            checkpoint
            for checkpoint in fedseg_checkpoints
            if compute_dice(runner, "fedseg", checkpoint["name"]) >= TARGET_DICE
        ),
        None,
    )
    if reached is None:
        sys.exit(
            f"fedseg never reached {TARGET_DICE}: {describe_checkpoint(runner, 'fedseg', fedseg_checkpoints[-1])}."
        )
    print_progress(runner, "fedseg", reached, fedseg_checkpoints[-1])

    # Scoring nnU-Net takes minutes, so its Dice is assumed to rise, and its checkpoints are bisected.
    peer_checkpoints = train_once(runner, "peer", MAX_SECONDS)
    below = peer_checkpoints[-1]
    if compute_dice(runner, "peer", below["name"]) >= TARGET_DICE:
        first = bisect.bisect_left(
            peer_checkpoints, TARGET_DICE, key=lambda checkpoint: compute_dice(runner, "peer", checkpoint["name"])
        )
        below = (
            peer_checkpoints[first - 1]
            if first
            else sys.exit(f"nnU-Net passed {TARGET_DICE} before its first checkpoint.")
        )
    print_progress(runner, "peer", below, peer_checkpoints[-1])

    ratio = below["seconds"] / reached["seconds"]
    cells = [
        f"CPU time to Dice {TARGET_DICE}",
        "nnU-Net",
        f"over {below['seconds']:.0f} s",
        f"{reached['seconds']:.0f} s",
        f"over {ratio:.3g}",
        f"{TARGET_RATIO}, {'met' if ratio >= TARGET_RATIO else '**not shown**'}",
    ]
    print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
