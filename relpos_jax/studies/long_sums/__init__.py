"""Where a model that adds breaks, on sums too long to score whole. See docs/addition.md."""
