"""The segmentation networks, and the model files that store them."""
