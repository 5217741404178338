"""Checks of the machine and the policy. `ros.doctor` adds those of the topics."""
