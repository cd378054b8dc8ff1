"""What a field may be written in: formulas, UFL and DOLFINx Functions."""
