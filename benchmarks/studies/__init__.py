"""Experiments on what is learned, on the statistics of comparisons, and on long or interrupted runs."""
