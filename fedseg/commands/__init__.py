"""The commands. Each is also a function of the `fedseg` package, which imports it on first use."""
