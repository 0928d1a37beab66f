"""What is computed from each group: one record per operator."""
