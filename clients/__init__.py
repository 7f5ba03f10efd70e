"""The Flower ClientApp entry point."""
