"""How fast a filter forgets its prior."""
