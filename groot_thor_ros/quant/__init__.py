"""Precision recipes, calibration and simulated quantisation, shared by the cuda and tensorrt back ends."""
