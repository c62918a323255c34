"""Where an array lies: placing a new one, resharding one, and assembling one from shards."""
