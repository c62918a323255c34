"""Files, and the names that other frameworks give their weights."""
