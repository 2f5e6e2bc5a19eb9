"""`explain`, and the table in which operations describe themselves to it."""
