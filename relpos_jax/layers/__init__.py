"""The Linen and NNX layers, and what they share. They do no attention themselves."""
