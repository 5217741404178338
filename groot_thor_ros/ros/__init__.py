"""The lifecycle node and its neighbours: the only importers of rclpy."""
