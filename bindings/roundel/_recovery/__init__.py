"""Saving a job's state and resuming from it, whatever the framework."""
