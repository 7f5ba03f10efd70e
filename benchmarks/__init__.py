"""Measurements. As a plain folder, it would lose to the package of the same name that Opacus installs."""
