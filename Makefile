PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark gpu-report

# Trains a segmenter on generated shapes. Each demo gets a new folder under runs/.
demo: .venv/.base
	$(BIN)/shuffledet train --cfg configs/demo.yaml

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA holds the datasets that docs/performance.md names. The peer's runs take hours, and are kept.
benchmark: .venv/.peer
	$(if $(DATA),,$(error give DATA=FOLDER, which holds bccd, aquarium and pothole))
	$(BIN)/python benchmarks/training.py $(DATA)/bccd
	$(BIN)/python benchmarks/race.py $(DATA)/bccd --epochs 5 8 25
	$(BIN)/python benchmarks/race.py $(DATA)/aquarium --epochs 15 25
	$(BIN)/python benchmarks/race.py $(DATA)/pothole --model yolo11n-seg --epochs 15 25
	$(BIN)/python benchmarks/inference.py benchmarks/scratch/runs/peer/weights/best.pt $(DATA)/pothole
	$(BIN)/python benchmarks/scoring.py

gpu-report: .venv/.dev .venv/.peer
	$(if $(DATA),,$(error give DATA=FOLDER, which holds aquarium and pothole))
	$(BIN)/shuffledet bench --device cuda --precision fp16
	$(BIN)/pytest tests/test_cuda.py
	$(BIN)/python benchmarks/training.py $(DATA)/aquarium --device 0 --imgsz 640 --batch 16 --set graph=true
	$(BIN)/python benchmarks/training.py $(DATA)/pothole --device 0 --imgsz 640 --batch 16 --set graph=true --model yolo11n-seg

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.dev .venv/.peer: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[$*]'
	touch $@ .venv/.base
