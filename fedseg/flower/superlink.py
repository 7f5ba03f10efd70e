"""The coordinator's SuperLink, behind a Caddy reverse proxy that exposes only Flower's Fleet API.

Flower's Control API has no authentication and uses the same port, so the SuperLink itself listens only on loopback.
"""

import json
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fedseg.deployment.credentials import create_server_certificate, parse_public_key, read_ca_key
from fedseg.deployment.protocol import CoordinatorSession
from fedseg.deployment.registry import FederationDirectory, split_address
from fedseg.errors import FedsegError
from fedseg.flower.connection import GridSiteConnection, SiteNode
from fedseg.flower.internals import TRANSFER_ERRORS, run_isolated
from fedseg.support.files import write_text
from fedseg.support.processes import LOOPBACK, ChildProcess, run_subprocess

# Flower sends tensors in chunks of 5 MB.
_MAX_REQUEST_BYTES = 32 * 2**20


def resolve_listen_address(address: str, listen: str | None) -> tuple[str, int]:
    """Return the (host, port) for Caddy, after checking that it can be bound. An empty host means all interfaces."""
    if not shutil.which("caddy"):
        raise FedsegError("`fedseg serve` requires Caddy. Install it with `apt install caddy`, or from conda-forge.")
    host, port = split_address(listen or address)
    if not listen:
        host = {"localhost": LOOPBACK, LOOPBACK: LOOPBACK, "::1": "::1"}.get(host, "")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise FedsegError(f"Cannot bind port {port}: {error.strerror}. Free it, or pass --listen.") from error
    return host, port


@contextmanager
def open_superlink(
    federation: FederationDirectory, listen_address: tuple[str, int], on_change: Callable[[list[str]], None]
) -> Iterator[GridSiteConnection]:
    """Start the SuperLink and its proxy, register the sites, and yield the connection to them.

    `on_change` receives the connected sites whenever they change.
    """
    registry = federation.read_registry()
    directory = federation.server_directory
    certificate, key = directory / "server.crt", directory / "server.key"
    ca_key = read_ca_key(federation.ca_key)
    create_server_certificate(ca_key, [split_address(registry.address)[0], LOOPBACK], certificate, key)
    site_keys = {site.name: parse_public_key(site.public_key) for site in registry.sites}
    options: list[str | Path] = ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
    options += ["--ssl-ca-certfile", federation.ca_certificate, "--ssl-certfile", certificate, "--ssl-keyfile", key]
    with run_isolated(["flower-superlink"], options, directory, federation.ca_certificate.read_bytes()) as (
        process,
        api,
    ):
        try:
            node_ids = api.start_run(list(site_keys.values()))
            nodes = {
                site: SiteNode(node_id, CoordinatorSession(ca_key, site_keys[site]))
                for site, node_id in zip(site_keys, node_ids, strict=True)
            }
            # The proxy starts last, so that no site is rejected before its key is registered.
            with (
                api.open_grid() as grid,
                _run_fleet_proxy(federation, listen_address, api.address, certificate, key) as proxy,
                closing(GridSiteConnection(grid, nodes, [process, proxy], on_change)) as connection,
            ):
                yield connection
        except TRANSFER_ERRORS as error:
            raise FedsegError(f"Flower's SuperLink failed: {error} See {process.log_path}.") from error


@contextmanager
def _run_fleet_proxy(
    federation: FederationDirectory, listen_address: tuple[str, int], upstream: str, certificate: Path, key: Path
) -> Iterator[ChildProcess]:
    """Run Caddy, which forwards Fleet API requests to `upstream` and answers all others with status 403."""
    host, port = listen_address
    directory = federation.server_directory
    environment = os.environ | {"XDG_DATA_HOME": str(directory), "XDG_CONFIG_HOME": str(directory)}
    fleet_route = {
        "match": [{"method": ["POST"], "path_regexp": {"name": "fleet", "pattern": "^/v1/fleet/([a-z-]+)$"}}],
        "handle": [
            {"handler": "request_body", "max_size": _MAX_REQUEST_BYTES},
            # Caddy matches the normalized path but would forward the raw one.
            {"handler": "rewrite", "uri": "/v1/fleet/{http.regexp.fleet.1}?"},
            {
                "handler": "reverse_proxy",
                "upstreams": [{"dial": upstream}],
                "transport": {"protocol": "http", "tls": _build_upstream_tls(federation.ca_certificate, environment)},
            },
        ],
    }
    server = {
        "listen": [f"[{host}]:{port}" if ":" in host else f"{host}:{port}"],
        "protocols": ["h1"],
        "automatic_https": {"disable": True},
        "tls_connection_policies": [{"certificate_selection": {"any_tag": ["server"]}}],
        "routes": [fleet_route, {"handle": [{"handler": "static_response", "status_code": 403}]}],
    }
    key_pair = {"certificate": str(certificate), "key": str(key), "tags": ["server"]}
    config = {
        "admin": {"disabled": True, "config": {"persist": False}},
        "storage": {"module": "file_system", "root": str(directory / "caddy")},
        "apps": {"http": {"servers": {"sites": server}}, "tls": {"certificates": {"load_files": [key_pair]}}},
    }
    config_path = directory / "caddy.json"
    write_text(config_path, json.dumps(config, indent=2))
    with run_subprocess(["caddy", "run", "--config", config_path], environment, directory / "caddy.log") as caddy:
        caddy.wait_for_port(host or LOOPBACK, port)
        yield caddy


def _build_upstream_tls(ca_certificate: Path, environment: dict[str, str]) -> dict[str, Any]:
    """Return Caddy's setting to trust `ca_certificate`. Caddy 2.8 replaced it with one that older versions reject."""
    modules = subprocess.run(["caddy", "list-modules"], env=environment, capture_output=True, text=True).stdout.split()
    if "tls.ca_pool.source.file" in modules:
        return {"ca": {"provider": "file", "pem_files": [str(ca_certificate)]}}
    return {"root_ca_pem_files": [str(ca_certificate)]}
