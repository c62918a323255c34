"""Schedules for the learning rate and the weight decay, and for the decay of an average."""
