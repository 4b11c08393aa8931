"""`gate` and `diff`: what a real server computes, token by token, on every rank."""
