"""Weighted sums of trees on disk, for `merge`, `read_average` and the snapshots."""
