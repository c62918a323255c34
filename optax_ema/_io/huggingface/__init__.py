"""Hugging Face folders: reading one a tensor at a time, and writing one a shard at a time.

like        a folder's tensors
weights     the new value of each, from a tree of parameters
rounding    casting a value to its tensor's dtype
folder      writing those as a new folder
files       which of its other files a model is loaded from
entries     what changes in its config and its index
hosts       one process writes, and all learn whether that went well
"""
