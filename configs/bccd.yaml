# A run configuration: shuffledet train --cfg configs/bccd.yaml
# The keys are the flags' names, and paths are relative to this file.
model: yolov8-shuffle.yaml
scale: n
data: ../datasets/bccd.yaml
imgsz: 320
epochs: 25
