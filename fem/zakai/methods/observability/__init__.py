"""What the data can tell about the prior."""
