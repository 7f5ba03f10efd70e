"""Run `serve` and three `join`s through clock skew, cut links and restarts, on synthetic data. Linux only.

python -m benchmarks.soak WORKSPACE [ROUNDS [ROUNDS_PER_FAULT]]

It fails if a command exits early or with an error, if no round ends for ten minutes, if a site's copy of the model
differs, or if a process's memory grows. WORKSPACE gets the logs, and samples.csv with the memory and the disk use.
"""

import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import fedseg
from benchmarks.cohort import write_cohort
from benchmarks.soak.network import Machine, Network, SkewedClock
from fedseg.support.files import list_files_recursively
from fedseg.support.processes import build_module_command
from fedseg.support.tables import write_table

# The first site is never restarted, so that its memory covers the whole run.
SKEW_SECONDS = {"site-0": 7200, "site-1": -1200, "site-2": 3}
COORDINATOR = "coordinator"
STALL_SECONDS = 600
# Between the second and the last fifth of the rounds. The first fifth is the warm-up.
MAX_MEMORY_GROWTH = 0.1


class Sample(NamedTuple):
    round: int
    machine: str
    measure: str
    mib: float


class Deployment:
    def __init__(self, stack: ExitStack, workspace: Path, round_count: int) -> None:
        self._stack = stack
        self._workspace = workspace
        write_cohort(workspace / "data", 4 * len(SKEW_SECONDS), len(SKEW_SECONDS))
        federation = workspace / COORDINATOR / "federation"
        for site, kit in fedseg.federate(federation, f"{Network.HUB_ADDRESS}:8443", list(SKEW_SECONDS)).items():
            kit.rename(workspace / site)
        self.run_directory = workspace / COORDINATOR / "run"
        self.network = Network(stack, SKEW_SECONDS)
        self.clocks = {site: SkewedClock(workspace / "clocks" / site, skew) for site, skew in SKEW_SECONDS.items()}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        arguments = ["serve", Path(__file__).with_name("experiment.toml"), "--federation", federation]
        arguments += ["--out", self.run_directory, "--set", f"training.rounds={round_count}"]
        self._start_command(COORDINATOR, self.network.hub, arguments, {})
        for site in SKEW_SECONDS:
            self.start_site(site)

    def start_site(self, site: str) -> None:
        arguments = ["join", self._workspace / site, "--data", self._workspace / "data"]
        arguments += ["--set", "runtime.threads=1", "--set", "runtime.device=cpu"]
        self._start_command(site, self.network.machines[site], arguments, self.clocks[site].environment)

    def kill_site(self, site: str) -> None:
        self.processes[site].kill()
        self.processes[site].wait()

    def kill_supernode(self, site: str) -> None:
        for pid, program in find_programs(self.processes[site].pid):
            if program == "flower-supernode":
                os.kill(pid, signal.SIGKILL)

    def count_rounds(self) -> int:
        with suppress(FileNotFoundError):
            return (self.run_directory / "metrics.jsonl").read_text().count("\n")
        return 0

    def take_samples(self) -> Iterator[Sample]:
        round_count = self.count_rounds()
        for machine, process in self.processes.items():
            with suppress(OSError):  # a process or a file has just gone
                for pid, program in find_programs(process.pid):
                    # The kernel may evict mapped libraries, so VmRSS can hide a leak or feign one. RssAnon cannot.
                    status = Path(f"/proc/{pid}/status").read_text()
                    for field, kibibytes in re.findall(r"(VmRSS|RssAnon):\s+(\d+)", status):
                        yield Sample(round_count, machine, f"{field} of {program}", int(kibibytes) / 2**10)
                byte_count = sum(path.stat().st_size for path in list_files_recursively(self._workspace / machine))
                yield Sample(round_count, machine, "disk", byte_count / 2**20)

    def _start_command(self, name: str, machine: Machine, arguments: list[object], clock: dict[str, str]) -> None:
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        environment |= clock | {"XDG_CACHE_HOME": str(self._workspace / name / "cache")}
        command = machine.wrap_command([*build_module_command("fedseg"), *arguments])
        with (self._workspace / f"{name}.log").open("ab") as output:
            self.processes[name] = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        self._stack.enter_context(self.processes[name])
        self._stack.callback(self.processes[name].kill)


def find_programs(pid: int) -> Iterator[tuple[int, str]]:
    """Yield the id and name of each process in the tree of `pid` that runs fedseg, Flower or Caddy."""
    for argument in Path(f"/proc/{pid}/cmdline").read_text().split("\0"):
        if Path(argument).name in ("serve", "join", "flower-superlink", "flower-supernode", "caddy"):
            yield pid, Path(argument).name
            break
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from find_programs(int(child))


def inject_faults(deployment: Deployment, rng: random.Random) -> Iterator[str]:
    """Cause the next fault at each iteration, and yield its description once it is over."""
    network = deployment.network
    for site, restarted_site in zip(cycle(SKEW_SECONDS), cycle(list(SKEW_SECONDS)[1:]), strict=False):
        deployment.processes[site].send_signal(signal.SIGSTOP)
        time.sleep(17)
        deployment.processes[site].send_signal(signal.SIGCONT)
        yield "join paused for 17 s"

        deployment.kill_site(restarted_site)
        deployment.start_site(restarted_site)
        yield "join killed and started again"

        # After 60 s without a heartbeat, Flower counts a node as offline.
        for seconds in (10, 70):
            network.disconnect_machine(site)
            time.sleep(seconds)
            network.reconnect_machine(site)
            yield f"link cut for {seconds} s"

        deployment.clocks[site].set_skew(SKEW_SECONDS[site] + rng.choice((-3600, 3600)))
        yield "clock stepped by an hour"

        network.disconnect_machine(restarted_site)
        deployment.kill_site(restarted_site)
        time.sleep(5)
        network.reconnect_machine(restarted_site)
        deployment.start_site(restarted_site)
        yield "power cut"

        deployment.kill_supernode(restarted_site)
        yield "SuperNode killed"


def run_soak(deployment: Deployment, round_count: int, rounds_per_fault: int, samples_file: Path) -> list[Sample]:
    rng = random.Random(0)
    faults = inject_faults(deployment, rng)
    fault_counts: Counter[str] = Counter()
    samples: list[Sample] = []
    start_time = last_progress_time = time.monotonic()
    last_round = 0
    while deployment.processes[COORDINATOR].poll() is None:
        time.sleep(0.5)
        if (current_round := deployment.count_rounds()) > last_round:
            last_round, last_progress_time = current_round, time.monotonic()
            samples += deployment.take_samples()
        if time.monotonic() > last_progress_time + STALL_SECONDS:
            sys.exit(f"No round has ended for {STALL_SECONDS} s after round {last_round}.")
        if last_round == round_count:
            continue
        for site in SKEW_SECONDS:
            if (status := deployment.processes[site].poll()) is not None:
                sys.exit(f"{site} exited with status {status} after round {last_round}.")
        if rounds_per_fault * (fault_counts.total() + 1) <= last_round < round_count - 3:
            time.sleep(rng.uniform(0, 3))  # to hit any of a round's exchanges
            write_table(samples_file, Sample._fields, [sample._asdict() for sample in samples])
            fault = next(faults)
            fault_counts[fault] += 1
            print(f"{time.monotonic() - start_time:5.0f} s, after round {last_round}: {fault}", flush=True)
    write_table(samples_file, Sample._fields, [sample._asdict() for sample in samples])
    if status := deployment.processes[COORDINATOR].returncode:
        sys.exit(f"serve exited with status {status} after round {last_round}.")
    statuses = {name: process.wait(STALL_SECONDS) for name, process in deployment.processes.items()}
    print(f"{deployment.count_rounds()} rounds in {time.monotonic() - start_time:.0f} s, with {dict(fault_counts)}.")
    if any(statuses.values()):
        sys.exit(f"Exit statuses: {statuses}.")
    return samples


def check_growth(samples: list[Sample], round_count: int) -> None:
    """Print each measure's median in each fifth of the rounds, and exit if RssAnon exceeds MAX_MEMORY_GROWTH."""
    series: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        series[sample.machine, sample.measure][5 * (sample.round - 1) // round_count].append(sample.mib)
    growing = []
    for (machine, measure), fifths in series.items():
        medians = [statistics.median(values) for values in fifths.values()]
        print(f"| {machine} | {measure}, MiB |", *(f"{median:.1f} |" for median in medians))
        if measure.startswith("RssAnon") and medians[-1] > (1 + MAX_MEMORY_GROWTH) * medians[1]:
            growing.append(f"{measure} at {machine}")
    if growing:
        sys.exit(f"Grown by more than {MAX_MEMORY_GROWTH:.0%}: {', '.join(growing)}.")


def main(workspace: Path, round_count: int = 455, rounds_per_fault: int = 20) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the commands are stopped too
    with ExitStack() as stack:
        deployment = Deployment(stack, workspace, round_count)
        samples = run_soak(deployment, round_count, rounds_per_fault, workspace / "samples.csv")
    check_growth(samples, round_count)
    model = (deployment.run_directory / "model.safetensors").read_bytes()
    for site in SKEW_SECONDS:
        if [path.read_bytes() for path in (workspace / site).glob("runs/*/model.safetensors")] != [model]:
            sys.exit(f"{site} does not have the coordinator's model.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), *map(int, sys.argv[2:]))
