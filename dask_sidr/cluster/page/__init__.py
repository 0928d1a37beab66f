"""The live page, on the port of the scheduler's dashboard."""
