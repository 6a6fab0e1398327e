"""The storage file formats of a bag: MCAP, sqlite3 and ROS 1."""
