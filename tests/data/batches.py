def kept_in(batch):
    """The real positions that nothing excludes."""
    positions = batch.mask
    for excluded in batch.exclude.values():
        positions = positions & ~excluded
    return positions
