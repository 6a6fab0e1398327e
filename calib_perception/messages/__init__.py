"""Conversion between value types and serialized ROS messages, without a ROS installation."""
