# What a vision_msgs array of labels with the same header cannot say.

uint8 UNRATED=0
uint8 EASY=1
uint8 MODERATE=2
uint8 HARD=3
uint8 BEYOND_HARD=4

std_msgs/Header header
string drive
bool follows_previous       # no frame of the drive is missing between the last one and this
string selection            # how the frame was chosen for labelling; empty if not recorded

# The labelled region. With no projection, it is the whole frame.
float64[] view_projection   # 3x4, row-major, from the header's frame to a camera's pixels
float64 view_width          # in pixels
float64[] dont_care         # left, top, right, bottom of each unlabelled area, in pixels

# One for each label.
bool[] ignore
uint8[] difficulty
