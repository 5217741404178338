"""What a checkpoint means: its metadata, its transforms and the policy. No torch, no ROS."""
