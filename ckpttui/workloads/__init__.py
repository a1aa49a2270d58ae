"""Small real CUDA programs, for the benchmark and the tour."""
