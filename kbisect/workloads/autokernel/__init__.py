"""An AutoKernel workspace as a hunt: its kernels, and the modules and calls of a model that they can stand in for."""
