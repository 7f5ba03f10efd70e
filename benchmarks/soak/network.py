"""Machines as network namespaces on one bridge, inside a user namespace that has no route out, each with its clock."""

import struct
import subprocess
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

# A namespace lasts as long as a process in it. This one prints a line once it is there, and ends with its input.
_HOLDER = ["sh", "-c", "ip link set lo up && echo && exec cat"]


class Machine:
    def __init__(self, stack: ExitStack, arguments: list[str]) -> None:
        holder = stack.enter_context(subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not (holder.stdout and holder.stdout.readline()):
            raise subprocess.CalledProcessError(holder.wait(), arguments)
        self.pid = holder.pid

    def wrap_command(self, arguments: Iterable[object]) -> list[str]:
        entry = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]
        return [*entry, *map(str, arguments)]

    def run_ip(self, *lines: str) -> None:
        subprocess.run(self.wrap_command(["ip", "-batch", "-"]), input="\n".join(lines), text=True, check=True)


class Network:
    """Needs `unshare`, `nsenter`, `ip`, and a kernel with user namespaces, bridges and veth pairs."""

    HUB_ADDRESS = "192.0.2.1"

    def __init__(self, stack: ExitStack, names: Iterable[str]) -> None:
        self.hub = Machine(stack, ["unshare", "--map-root-user", "--net", *_HOLDER])
        self.machines = {name: Machine(stack, self.hub.wrap_command(["unshare", "--net", *_HOLDER])) for name in names}
        self.hub.run_ip("link add name hub type bridge", "link set hub up")
        self.hub.run_ip(f"address add {self.HUB_ADDRESS}/24 dev hub")
        for number, machine in enumerate(self.machines.values(), start=2):
            self.hub.run_ip(
                f"link add name port{number} type veth peer name cable netns {machine.pid}",
                f"link set port{number} master hub up",
            )
            machine.run_ip(f"address add 192.0.2.{number}/24 dev cable", "link set cable up")

    def disconnect_machine(self, name: str) -> None:
        self.machines[name].run_ip("link set cable down")

    def reconnect_machine(self, name: str) -> None:
        self.machines[name].run_ip("link set cable up")


class SkewedClock:
    """The wall clock of the processes that get `environment`. Needs a C compiler."""

    def __init__(self, directory: Path, skew_seconds: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        library = directory / "clock_skew.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("clock_skew.c")], check=True)
        self._skew_file = directory / "skew_seconds"
        self._skew_file.touch()
        self.set_skew(skew_seconds)
        self.environment = {"LD_PRELOAD": str(library), "CLOCK_SKEW_FILE": str(self._skew_file)}

    def set_skew(self, seconds: int) -> None:
        with self._skew_file.open("r+b") as stream:  # truncating a mapped file would crash its readers
            stream.write(struct.pack("q", seconds))
