"""Between torch's named tensors and a tree of parameters."""
