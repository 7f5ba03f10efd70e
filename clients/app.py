"""The ClientApp that `flwr run` starts for each node."""

from fedseg.flower.simulation.grid import build_client_app

app = build_client_app()
