# Why a frame was flagged.

string criterion
string sensor               # empty if no one sensor is the cause
string description          # for people
float64 value
float64 threshold
uint32[] object_indices     # into that sensor's ObjectArray.objects
