"""Code that opens what earlier releases stored: one module per stored artifact."""
