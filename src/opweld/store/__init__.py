"""What opweld keeps on disk: the cache, model packs and kernel packs."""
