"""What is minimised or sampled: a model, its unknowns, measurements, noise and priors."""
