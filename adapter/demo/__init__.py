"""A small MXFP4 model served by the real engine, and checked against transformers."""
