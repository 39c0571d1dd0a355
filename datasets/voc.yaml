# Pascal VOC 2007 and 2012: 16,551 training and 4,952 validation images, with boxes of 20 classes.
# From http://host.robots.ox.ac.uk/pascal/VOC/, unpack VOCtrainval_06-Nov-2007.tar, VOCtest_06-Nov-2007.tar
# and VOCtrainval_11-May-2012.tar beside this file. Together they make:
#
#   VOCdevkit/VOC2007/{Annotations,ImageSets,JPEGImages}/
#   VOCdevkit/VOC2012/{Annotations,ImageSets,JPEGImages}/
#
# Labels by the PASCAL VOC organisers. The images are under Flickr's terms of use.
path: VOCdevkit  # relative to this file, or absolute
train:
  - VOC2007/ImageSets/Main/trainval.txt
  - VOC2012/ImageSets/Main/trainval.txt
val: VOC2007/ImageSets/Main/test.txt
names: [
  aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse, motorbike,
  person, pottedplant, sheep, sofa, train, tvmonitor
]
