"""What `gate` and `diff` put into each rank of a server that they start. No other server has it."""
