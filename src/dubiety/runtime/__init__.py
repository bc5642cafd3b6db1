"""Services with no statistics in them: memory, seeds, files, processes and compilation."""
