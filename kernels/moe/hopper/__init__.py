"""The GEMMs for Hopper, in Gluon."""
