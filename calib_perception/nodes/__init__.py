"""The onboard ROS nodes, which are thin wrappers around the stages, and their launch logic."""
