"""Requests for the bytes of remote objects: concurrent, retried, and each with its version."""
