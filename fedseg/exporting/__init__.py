"""Export of a model for use without fedseg. A subpackage named `export` would shadow `fedseg.export()`."""
