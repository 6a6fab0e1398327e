# One detected object. A value that was not estimated is NaN, or an empty array.

string class_id             # lower case: car, pedestrian, cyclist, ...
float64 score               # calibrated probability that it matches a real object of its class
float64 raw_score

# (x, y, z, length, width, height, yaw) in metres and radians, in the header's frame, with yaw
# about the levelled vertical; or (cx, cy, w, h) in pixels.
float64[] box
float64[] covariance        # calibrated; row-major over the values of box
float64[] raw_covariance
float64 flip_probability    # that the object faces the opposite way

float64 interval_level      # the probability that a true value lies within its interval
float64[] interval_lower    # one for each value of box
float64[] interval_upper

int32 point_count           # lidar returns inside the box; -1 for a camera
SampleStatistics samples
