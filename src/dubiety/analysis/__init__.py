"""What is done with a fit: scores, comparisons, decisions, plots and the report."""
