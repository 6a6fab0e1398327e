"""The camera networks in torch, which the CPU runtime does not import."""
