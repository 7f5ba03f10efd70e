"""Sliding-window inference, ensembles, post-processing and prediction files."""
