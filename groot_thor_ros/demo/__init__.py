"""What the demo puts around the real node: a simulated arm, a task, and a small policy trained for it."""
