# A summary of the sensor frame, from which a failing sensor can be told.

uint32[] points_per_sector  # equal sectors of azimuth, anticlockwise from -x; empty for a camera
float64 brightness          # mean, from 0 to 1; NaN for a lidar
uint32 image_width          # 0 for a lidar
uint32 image_height
uint32 checksum             # CRC-32 of the frame's data
