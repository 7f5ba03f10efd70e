"""The Flower ServerApp entry point."""
