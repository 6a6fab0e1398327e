"""File output, array types, resource paths and other helpers with no domain logic."""
