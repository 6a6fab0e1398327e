"""Readers that present public datasets as labelled recordings."""
