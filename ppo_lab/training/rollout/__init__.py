"""Collecting a rollout: the loop, the collectors, the buffer, and then values and advantages."""
