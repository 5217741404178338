"""NVIDIA's ZeroMQ policy protocol, from both ends. Imports no torch."""
