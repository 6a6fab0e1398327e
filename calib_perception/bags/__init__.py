"""Reading and writing bags, clips, and data set import."""
