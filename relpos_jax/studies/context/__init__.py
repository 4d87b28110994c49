"""How a language model reads beyond its training length. See docs/context.md."""
