"""Segmentation metrics, result files and leakage checks. Nothing here imports torch."""
