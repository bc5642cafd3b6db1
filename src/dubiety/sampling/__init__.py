"""What samplers and ensembles share above the model: starts, run lengths and diagnostics."""
