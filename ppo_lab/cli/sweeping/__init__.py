"""Runs the jobs of a sweep, on this machine or on a Ray cluster."""
