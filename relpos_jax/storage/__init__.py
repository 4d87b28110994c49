"""Files: where they are, how they are written, and which version they have."""
