"""What the families of methods share."""
