"""Power averages that were saved during a run, and other averages rebuilt from them."""
