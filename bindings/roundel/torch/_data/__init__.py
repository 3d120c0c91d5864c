"""Gives each rank its share of a DataLoader."""
