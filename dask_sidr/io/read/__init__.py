"""From stored bytes to values."""
