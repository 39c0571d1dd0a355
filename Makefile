PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark race-bccd race-aquarium race-pothole race-weights speeds gpu-report

demo test lint:
	$(PYTHON) tasks.py $@

# DATA holds the datasets that docs/performance.md names. The peer's whole runs take hours, and are kept.
# With PEER_WEIGHTS, a folder of its bccd-yolo11n.pt and pothole-yolo11n-seg.pt, they are left out: their scores
# are read from that page, and their times are projected from two epochs.
SCRATCH := $(or $(SHUFFLEDET_SCRATCH),benchmarks/scratch)
WEIGHTS := $(or $(PEER_WEIGHTS),$(SCRATCH))
RUN = $(if $(DATA),,$(error give DATA=FOLDER, which holds the datasets))$(BIN)/python benchmarks
SCORES := $(if $(PEER_WEIGHTS),--published-scores)

benchmark: race-bccd race-aquarium race-pothole speeds
	$(RUN)/plot_races.py $(SCRATCH)/race.png

race-bccd: .venv/.peer
	$(RUN)/race.py $(DATA)/bccd --epochs 8 14 20 --long 100 $(SCORES)

race-aquarium: .venv/.peer
	$(RUN)/race.py $(DATA)/aquarium --epochs 10 15 --long 100 $(SCORES)

race-pothole: .venv/.peer
	$(RUN)/race.py $(DATA)/pothole --model yolo11n-seg --epochs 14 16 20 --long 100 $(SCORES)

# Fine-tunes one checkpoint in both tools: make race-weights PT=yolo11n.pt DATA=my-data [IMGSZ=640]
race-weights: .venv/.peer
	$(if $(PT),,$(error give PT=FILE.pt, and DATA=DATASET))
	$(RUN)/race.py $(DATA) --weights $(PT) --imgsz $(or $(IMGSZ),320) --epochs 10 20 40

speeds: .venv/.dev .venv/.peer
	$(RUN)/training.py $(DATA)/bccd
	$(RUN)/training.py $(DATA)/bccd --model yolov8s
	$(RUN)/training.py $(DATA)/pothole --model yolo11n-seg
	$(RUN)/training.py $(DATA)/bccd --images 48 --imgsz 640 --epochs 2 --rounds 1
	$(RUN)/training.py $(DATA)/bccd --images 32 --imgsz 640 --epochs 2 --rounds 1 --model yolov8s
	$(RUN)/training.py $(DATA)/pothole --images 32 --imgsz 640 --epochs 2 --rounds 1 --model yolo11n-seg
	$(RUN)/inference.py $(WEIGHTS)/bccd-yolo11n.pt $(DATA)/bccd --skip coco
	$(RUN)/inference.py $(WEIGHTS)/pothole-yolo11n-seg.pt $(DATA)/pothole --skip coco,export,summary
	$(RUN)/commands.py $(WEIGHTS)/pothole-yolo11n-seg.pt $(DATA)/coco-tiny
	$(RUN)/scoring.py

GPU := --device 0 --imgsz 640 --set graph=true
gpu-report: .venv/.dev .venv/.peer
	$(if $(DATA),,$(error give DATA=FOLDER, which holds aquarium640 and pothole))
	$(BIN)/pytest tests/test_cuda.py tests/fast/test_gpu_norm.py
	$(BIN)/shuffledet train --cfg configs/demo.yaml --device 0
	$(RUN)/gpu_latency.py
	for batch in 16 64; do \
	  for task in "aquarium640 --model yolo11n" "pothole --model yolo11n-seg" "aquarium640 --model yolo11s" "aquarium640 --model yolo11l"; do \
	    $(RUN)/training.py $(DATA)/$$task $(GPU) --batch $$batch --epochs 5 --rounds 1 || exit; \
	  done; \
	done
	$(RUN)/race.py $(DATA)/aquarium640 $(GPU) --epochs 10 15 20 30 --seeds 1

.venv/.base .venv/.dev .venv/.peer: .venv/.%: pyproject.toml
	$(PYTHON) tasks.py install $*
