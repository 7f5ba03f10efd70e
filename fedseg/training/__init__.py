"""Local training on one client: patch sampling, augmentation, the loss, the optimizer and the step loop."""
