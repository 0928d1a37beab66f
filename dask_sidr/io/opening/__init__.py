"""From paths to one lazy Dataset."""
