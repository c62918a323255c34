"""Reading and writing files, and translating the names that other frameworks give their weights.

checkpoints/  finds a run's checkpoints, and reads and writes Orbax and safetensors
convert/      pairs PyTorch's named tensors with the leaves of a pytree, in memory
huggingface/  loads and exports Hugging Face model folders, by means of the other two
"""
