"""ROS nodes that play a recording to the live nodes, and the isolated graph that they run in."""
