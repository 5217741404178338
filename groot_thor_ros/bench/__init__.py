"""Timing the back ends side by side."""
