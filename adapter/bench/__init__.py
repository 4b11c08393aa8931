"""Our kernels beside the engine's own, in the engine's layer, on one card and in one run."""
