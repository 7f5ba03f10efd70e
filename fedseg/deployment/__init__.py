"""Federated training across remote sites: credentials, the wire protocol, the coordinator and the site."""
