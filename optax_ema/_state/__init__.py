"""Finding, reading and writing a state from outside the optimizer's step."""
