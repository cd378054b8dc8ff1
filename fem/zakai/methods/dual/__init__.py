"""The optimal control problem that is dual to filtering."""
