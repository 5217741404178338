"""Running a recording through a policy, and measuring how far its actions are from others."""
