# A frame that deserves a second look.

std_msgs/Header header      # the flagged frame's
float64 severity            # from 0 to 1
Reason[] reasons
string[] sensors            # the name of each entry of objects
ObjectArray[] objects
