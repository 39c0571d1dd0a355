"""Ultralytics' settings, typed as key=value or saved in an args.yaml, as ours."""
