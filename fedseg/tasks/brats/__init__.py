"""Everything specific to BraTS and FeTS. Other packages use it through `fedseg.tasks.registry`."""
