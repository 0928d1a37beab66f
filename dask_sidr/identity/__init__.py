"""What a result is and what it reads, apart from how it is computed."""
