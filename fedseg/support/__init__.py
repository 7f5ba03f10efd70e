"""General utilities that depend on neither medical imaging nor federated learning."""
