"""Segmentation tasks: input channels, labels, scored regions and the label values in files."""
