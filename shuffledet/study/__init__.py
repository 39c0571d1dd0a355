"""Ablations: the plan, the runs, the statistics and the report."""
