"""The federated training loop: server, client, messages and tensor stores. This package does not import Flower."""
