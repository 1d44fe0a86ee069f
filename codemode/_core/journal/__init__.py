"""All that a cell took from outside, in order, so that it can be replayed."""
