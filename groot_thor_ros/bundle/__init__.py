"""Bundles: folders that hold a verified model in one precision, and all else that a robot needs to run it."""
