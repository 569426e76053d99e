"""The public functions, one job to a file. This is the only place where the stages meet."""
