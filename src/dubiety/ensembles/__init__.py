"""Point estimates: one mode, or several."""
