"""The demo without ROS, and the summary of a live or offline demo."""
