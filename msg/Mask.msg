# Which pixels belong to one object, within a window of the image. Outside it, none do.

uint32 left
uint32 top
uint32 width
uint32 height
uint8[] probability     # row-major; the mean over the samples, with 255 for 1
uint8[] deviation       # the standard deviation over the samples, on the same scale
