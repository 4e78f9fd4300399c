"""The parts of `benchmarks.gpu_check`, and the count of what a GPU is asked to do."""
