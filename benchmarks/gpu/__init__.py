"""Proves the CUDA backend on a real GPU, and times it: `python -m benchmarks.gpu`."""
