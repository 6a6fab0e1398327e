"""Boxes, IoU, covariance, rigid transforms, camera models and the ground plane."""
