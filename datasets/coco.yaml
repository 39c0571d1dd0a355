# COCO 2017: 118,287 training and 5,000 validation images, with boxes and masks of 80 classes.
# From https://cocodataset.org/#download, unpack train2017.zip, val2017.zip and
# annotations_trainval2017.zip (about 20 GB) into the folder that `path` names:
#
#   coco/annotations/instances_train2017.json    coco/train2017/
#   coco/annotations/instances_val2017.json      coco/val2017/     (coco/images/val2017/ works too)
#
# Labels by the COCO Consortium, CC BY 4.0. Each image's licence is in the JSON.
path: coco  # relative to this file, or absolute
train: annotations/instances_train2017.json
val: annotations/instances_val2017.json
names: [
  person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant,
  stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe,
  backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat,
  baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl,
  banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch,
  potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven,
  toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush
]
