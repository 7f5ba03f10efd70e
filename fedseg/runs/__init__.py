"""A training run: its directory, preparation, round loop, checkpoints and final evaluation."""
