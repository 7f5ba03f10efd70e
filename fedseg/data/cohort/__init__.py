"""Assign each discovered case its patient, client, institution and split."""
