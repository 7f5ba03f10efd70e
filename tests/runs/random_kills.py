"""Kill a run at random times, and print statistics about the kills as JSON.

This is a script because it forks after the slow imports, which makes each restart cheap, and pytest's process is not
safe to fork.
"""

import itertools
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from fedseg.commands.run import run
from fedseg.runs.directory import RunDirectory, get_last_committed_round

experiment, data_root, output_directory, requested_kills, *overrides = sys.argv[1:]
run_directory = RunDirectory(Path(output_directory))
checkpoint_root = run_directory.checkpoint_root
rng = random.Random(0)
statistics = {"kills": 0, "kills_during_checkpoint": 0, "max_rounds_lost": 0}


def is_partial_checkpoint(directory):
    return (
        any(directory.glob("*.safetensors"))
        and directory.name.startswith("round-")
        and not (directory / "manifest.json").exists()
    )


def kill_self_during_checkpoint(open_count):
    """Send SIGKILL at the `open_count`-th open() in a partial checkpoint, which is too brief to hit from outside."""
    counter = itertools.count(1)

    def handle_audit_event(event, arguments):
        if event == "open" and is_partial_checkpoint(Path(str(arguments[0])).parent) and next(counter) == open_count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(handle_audit_event)


def kill_after(seconds, pid):
    """Kill `pid` after `seconds` or 3 rounds, so that the run outlasts all kills on a fast machine."""
    deadline, last_round = time.monotonic() + seconds, get_last_committed_round(checkpoint_root) + 3
    while time.monotonic() < deadline and get_last_committed_round(checkpoint_root) < last_round:
        time.sleep(0.002)
    os.kill(pid, signal.SIGKILL)


while statistics["kills"] < int(requested_kills):
    uses_timer, seconds, open_count = statistics["kills"] % 3, rng.uniform(0, 0.6), rng.randint(1, 10)
    if not (pid := os.fork()):
        if not uses_timer:
            kill_self_during_checkpoint(open_count)
        run(experiment, data_root, output_directory, overrides)
        os._exit(0)
    if uses_timer:
        kill_after(seconds, pid)
    if os.waitpid(pid, 0)[1] != signal.SIGKILL:
        break
    statistics["kills"] += 1
    statistics["kills_during_checkpoint"] += any(map(is_partial_checkpoint, checkpoint_root.glob("round-*")))
    rounds_lost = len(run_directory.read_rounds()) - get_last_committed_round(checkpoint_root)
    statistics["max_rounds_lost"] = max(statistics["max_rounds_lost"], rounds_lost)
print(json.dumps(statistics))
