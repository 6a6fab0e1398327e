"""Stages: serialized frames in, typed results out. Both runners execute them."""
