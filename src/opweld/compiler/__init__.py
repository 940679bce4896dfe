"""From a module to an image: weights prepared, memory planned, and the host program emitted."""
