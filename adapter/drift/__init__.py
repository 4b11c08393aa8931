"""Pins and fingerprints, and a patch that applies only to code that they vouch for."""
