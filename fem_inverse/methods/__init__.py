"""The methods that take a Problem or a Fit. None of them sees a mesh."""
