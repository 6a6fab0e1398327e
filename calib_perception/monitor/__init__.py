"""The corner-case monitor, which flags frames that are likely to contain detection errors."""
