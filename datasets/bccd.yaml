# BCCD: 364 photographs of blood smears, with boxes round three kinds of cell, in Pascal VOC's format.
# Beside this file, run `git clone https://github.com/Shenggan/BCCD_Dataset`, which makes:
#
#   BCCD_Dataset/BCCD/{Annotations,ImageSets,JPEGImages}/
#
# Labels by cosmicad and akshaylamba, MIT licence.
path: BCCD_Dataset/BCCD  # relative to this file, or absolute
train: ImageSets/Main/train.txt
val: ImageSets/Main/val.txt
test: ImageSets/Main/test.txt
names: [Platelets, RBC, WBC]
