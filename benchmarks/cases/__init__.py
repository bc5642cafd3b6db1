"""One module a case. Its docstring is its help, and `run(options)` prints its tables."""
