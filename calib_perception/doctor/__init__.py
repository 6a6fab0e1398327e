"""Checks of a vehicle's setup, each with its fix."""
