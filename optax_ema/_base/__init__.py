"""Argument checks, dtypes, trees by path, masks and placement. Nothing here knows an optimizer."""
