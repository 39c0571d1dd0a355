"""COCO scoring, results files and plots."""
