"""One cell: its life, its calls, its output and its report."""
