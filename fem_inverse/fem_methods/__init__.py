"""The methods that need finite elements, and so stand above both `methods` and `fem`."""
