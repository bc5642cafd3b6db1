"""One self-contained page that says whether to trust a model of a table."""
