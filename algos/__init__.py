"""One script per algorithm. Each stands alone: run it, copy it or read it."""
