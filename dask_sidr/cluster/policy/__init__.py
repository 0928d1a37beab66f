"""Which task runs next, and where: plain data that needs no cluster."""
