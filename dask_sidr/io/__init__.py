"""Sources that queries read and sinks that jobs write."""
