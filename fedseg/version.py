"""The version, kept here as well as in pyproject.toml because a Flower bundle is never installed."""

VERSION = "0.3.0"
