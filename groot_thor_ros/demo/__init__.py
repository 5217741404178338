"""The two things that the demo puts around the real node: a simulated world, and a policy for it."""
