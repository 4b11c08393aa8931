"""The GEMMs, in Gluon. Each family of GPUs has its own inner product, and shares the rest."""
