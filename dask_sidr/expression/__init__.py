"""A query's input as a small tree of selections and cell-wise steps over stored arrays."""
