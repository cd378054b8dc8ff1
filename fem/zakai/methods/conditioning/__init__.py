"""The Doob transform: conditioning on the future, up to a horizon."""
