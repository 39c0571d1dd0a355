# What `make demo` trains: a segmenter with ShuffleAttention, on generated shapes.
model: yolo11n-seg
attention: shuffle
data: shapes
imgsz: 160
epochs: 5
