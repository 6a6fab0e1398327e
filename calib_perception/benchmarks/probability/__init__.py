"""A benchmark of CaPE against the nine baselines of its paper."""
