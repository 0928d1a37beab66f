"""Compiled loops over arrays in memory. They are serial and release the GIL."""
