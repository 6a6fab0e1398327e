"""Recording clips around corner cases: buffering, writing, retention and salvage."""
