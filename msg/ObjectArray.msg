# Everything that a detector found in one frame, down to a low fixed score.

std_msgs/Header header              # the sensor frame's
string model_id
string map_id                       # empty if no calibration map was applied
string[] class_ids                  # all that the model can detect
geometry_msgs/Quaternion levelling  # turns the header's frame so that z is the ground's normal
SensorStatistics sensor
Object[] objects                    # in descending score
