"""Experiment configuration: the schema, and loading from presets and TOML files."""

from fedseg.config.loading import Overrides, dump_experiment, flatten_config, load_experiment
from fedseg.config.schema import Experiment

__all__ = ["Experiment", "Overrides", "dump_experiment", "flatten_config", "load_experiment"]
