"""The public verbs. Arguments are checked here, once."""
