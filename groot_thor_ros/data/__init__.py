"""Bags and LeRobot data sets as streams of observations, with neither ROS nor torch."""
