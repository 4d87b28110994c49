"""A run's folder: what it stores, what it was made from, and how older ones are read."""
