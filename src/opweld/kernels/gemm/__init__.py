"""Matrix products: the register tile, and the cache blocking around it."""
