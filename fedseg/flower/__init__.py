"""The only package that imports Flower and Ray, and the environment variables that keep both offline."""

import os
import secrets
from pathlib import Path

from fedseg.support.processes import LOOPBACK

NO_OUTBOUND_TRAFFIC = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Under `uv run`, Ray would otherwise upload the working directory, scans included, and fail above 512 MiB.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Both libraries read these on import, and this package is imported before either.
for _name, _value in NO_OUTBOUND_TRAFFIC.items():
    os.environ.setdefault(_name, _value)


def build_simulation_environment(directory: Path, starts_ray: bool = True) -> dict[str, str]:
    """Return the environment of a simulation whose temporary files go to `directory`.

    With `starts_ray`, Ray binds only to loopback and requires a new token. Otherwise it attaches to a running cluster.
    """
    # Ray probes cloud-metadata addresses unless this file is in the home directory; there is no flag for it.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | NO_OUTBOUND_TRAFFIC
    environment |= {
        "HOME": str(directory),
        "FLWR_HOME": str(directory / "flwr"),
        "RAY_TMPDIR": str(directory),
        "RAY_worker_niceness": "0",  # at Ray's default of 15, any other process would starve training
    }
    if starts_ray:
        environment |= {
            # Despite its name, this also keeps Ray on Linux from finding and binding the LAN address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Any local user can reach a loopback port, and Ray's ports execute code.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Prestarted workers lack the job's runtime_env, so no actor could use them.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
    elif "HOME" in os.environ:
        (directory / ".ray").symlink_to(Path(os.environ["HOME"]) / ".ray")  # may contain the cluster's token
    return environment


def bypass_proxy_for_loopback() -> None:
    """Add the loopback address to no_proxy, so that this process and its children reach local ports directly."""
    hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")).split(",")
    os.environ["no_proxy"] = ",".join(dict.fromkeys(filter(None, [*hosts, LOOPBACK])))
