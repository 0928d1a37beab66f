"""Integer geometry: which input feeds which output, and how both are cut."""
