"""From files as downloaded to arrays ready for a network. Nothing here imports torch."""
