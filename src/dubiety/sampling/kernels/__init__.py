"""The samplers' transitions. They see a log density and nothing else."""
