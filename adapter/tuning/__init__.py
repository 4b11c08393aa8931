"""Plans that were raced on this kind of GPU, and the tables that keep the winners."""
