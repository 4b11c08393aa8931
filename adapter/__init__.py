"""Everything between the kernels and a serving engine, and the commands."""
