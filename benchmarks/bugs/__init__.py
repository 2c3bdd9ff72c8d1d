"""Public bugs of kernels, options, versions and layouts, each hunted as it was reported and again once mended."""
