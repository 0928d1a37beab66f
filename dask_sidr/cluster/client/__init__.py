"""The part of a job that runs in the user's process."""
