"""Samplers. They see a log density over stacks of vectors, and nothing else."""
