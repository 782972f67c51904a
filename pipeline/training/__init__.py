"""Training: launching ranks, iterating over ensemble members, and training each member."""
