"""From the description of an observation to the operator that reads it."""
