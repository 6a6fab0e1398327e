"""2D object detection in camera images, with Monte Carlo dropout."""
