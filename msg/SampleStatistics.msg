# How repeated stochastic passes of a network disagree about one object.
# With no sampling, count is 0, the arrays are empty and the rest is NaN.

uint32 count
float64[] class_means       # in the order of ObjectArray.class_ids
float64[] class_deviations
float64 class_spread        # the largest of class_deviations
float64 entropy             # of class_means, in nats
float64 mutual_information  # in nats
float64[] box_deviations    # one for each value of Object.box
float64 box_spread          # box_deviations as one figure, relative to the box's size
float64 mask_uncertainty
