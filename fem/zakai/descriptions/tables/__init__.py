"""Tables of data, and the dates and times in them."""
