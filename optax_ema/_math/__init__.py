"""The formulas, each under its equation: arrays in and arrays out, with no trees or options."""
