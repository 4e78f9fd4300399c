"""The `workers` backend: environments that step in other processes and write to shared memory."""
