"""The private names of other libraries that this package uses."""
