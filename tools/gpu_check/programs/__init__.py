"""The Python checks. Each is the program of a job that gpu_check.plan describes."""
