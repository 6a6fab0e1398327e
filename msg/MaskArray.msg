# The masks of one frame's objects.

std_msgs/Header header  # the image's
Mask[] masks            # one for each entry of the ObjectArray with the same header
