"""Everything between a message and a command, with time passed in. No torch and no ROS."""
