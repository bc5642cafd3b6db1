"""A network linearised in its weights."""
