"""Moments and quantiles of a mixture over draws, compiled for the CPU in single precision.

Rows lie in the vector lanes and no sum runs across them, so a row's result does not depend on the
others. `deferred.py` is the way in. The tests hold each result equal to its torch form.
"""
