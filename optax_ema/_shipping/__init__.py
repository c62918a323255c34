"""Writing a Hugging Face folder, a shard at a time."""
