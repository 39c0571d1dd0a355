# A full COCO run, for one GPU or many: see docs/distributed.md. These settings have not been tuned on COCO.
model: yolo11n
data: ../datasets/coco.yaml
imgsz: 640
batch: 256
epochs: 300
close_mosaic: 0.05
zoom: 0.5
saturation: 0.7
brightness: 0.4
val_every: 5
