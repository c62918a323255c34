"""Argument checks, dtypes, trees by path, masks and messages. Nothing here knows an optimizer."""
