"""Ultralytics' keys and their defaults, as the args.yaml files of releases 8.0 to 8.4 show them."""

from collections.abc import Collection
from typing import Any

from shuffledet.errors import suggest

TASKS = ("detect", "segment")
OTHER_TASKS = ("classify", "pose", "obb")

# The keys that change what a run learns → the default, or a tuple of those that releases have had.
RECIPE: dict[str, Any] = {
    **{"time": None, "patience": (50, 100), "batch": 16, "seed": 0, "freeze": None, "fraction": 1},
    **{"pretrained": True, "resume": False, "single_cls": False, "classes": None},
    **{"val": True, "split": "val"},
    **{"amp": True, "compile": False, "rect": False, "multi_scale": 0, "image_weights": False},
    **{"optimizer": "auto", "lr0": 0.01, "momentum": 0.937, "weight_decay": 0.0005, "nbs": 64},
    **{"lrf": 0.01, "cos_lr": False, "warmup_epochs": 3, "warmup_momentum": 0.8, "warmup_bias_lr": (0.1, 0)},
    **{"box": 7.5, "cls": 0.5, "dfl": 1.5, "cls_pw": 0, "label_smoothing": 0, "fl_gamma": 0},
    **{"overlap_mask": True, "mask_ratio": 4, "distill_model": None},
    **{"hsv_h": 0.015, "hsv_s": 0.7, "hsv_v": 0.4},
    **{"translate": 0.1, "scale": 0.5, "fliplr": 0.5, "flipud": 0},
    **{"mosaic": 1, "close_mosaic": 10, "degrees": 0, "shear": 0, "perspective": 0, "bgr": 0},
    **{"mixup": 0, "cutmix": 0, "copy_paste": 0, "augmentations": None},
}
# Those that say what a run is, and so hold even at their defaults.
JOB = {"task", "mode", "model", "data", "epochs", "imgsz"}
# Those that say where it ran.
PLACE = {"project", "name", "exist_ok", "save_dir", "device", "workers", "cache"}
# Those for other commands, other tasks or Ultralytics' own workings.
SWITCHES = {
    *("save", "verbose", "deterministic", "profile", "plots", "save_json", "save_hybrid", "half", "dnn"),
    *("stream", "stream_buffer", "visualize", "augment", "agnostic_nms", "retina_masks", "save_frames"),
    *("save_txt", "save_conf", "save_crop", "show_labels", "show_conf", "show_boxes", "boxes", "hide_labels"),
    *("hide_conf", "keras", "optimize", "int8", "dynamic", "simplify", "nms", "end2end", "v5loader"),
    *("show", "cls_remap", "channels_last"),
}
IDLE = SWITCHES | {
    *("cfg", "save_period", "dropout", "conf", "iou", "max_det", "quantize", "source", "vid_stride", "embed"),
    *("line_width", "line_thickness", "format", "opset", "workspace", "tracker", "min_memory"),
    *("pose", "kobj", "rle", "angle", "dis", "dlog", "dgrad", "dlam"),
    *("copy_paste_mode", "auto_augment", "erasing", "crop_fraction"),
}
KEYS = {*RECIPE, *JOB, *PLACE, *IDLE}

# Training settings that differ only in name.
RENAMED = {"fliplr": "mirror", "translate": "shift"}
RENAMED |= {"hsv_h": "hue", "hsv_s": "saturation", "hsv_v": "brightness"}
RENAMED |= {"box": "box_gain", "cls": "class_gain", "dfl": "dfl_gain"}
_NEAREST = RENAMED | {"lr0": "lr", "warmup_epochs": "warmup", "project": "out", "name": "out"}
_NEAREST |= {"amp": "precision", "single_cls": "classes", "pretrained": "weights"}

# What to use for a key that has no translation.
ADVICE = {
    "patience": "a run always ends its schedule and keeps its best epoch; shorten it with --epochs or --time",
    "nbs": "accumulate is the number of batches in an update",
    "lrf": "the rate falls to zero, over the share of the run that decay gives",
    "cos_lr": "the rate falls in a line, over the share of the run that decay gives",
    "val": "val_every is the number of epochs between validations",
    "fraction": "every image is used",
    "rect": "the canvas always has the shape of the typical image",
    "distill_model": "use --teacher",
    "quantize": "use --precision, or export --int8",
    "iou": "scores are taken after NMS at 0.7",
    "show": "the drawn pictures are saved in the output folder",
}


def is_default(key: str, value: object) -> bool:
    default = RECIPE.get(key, ())
    return value in (default if isinstance(default, tuple) else (default,))


def is_switch(key: str) -> bool:
    return key in SWITCHES or key == "exist_ok" or isinstance(RECIPE.get(key), bool)


def suggest_setting(key: object, ours: Collection[str]) -> str:
    """As `suggest`, but a word of Ultralytics' gets our word for it, and not the one that is spelled most alike."""
    if key in _NEAREST:
        return f"did you mean '{_NEAREST[str(key)]}'?"
    if key in ADVICE:
        return ADVICE[str(key)]
    return "it is Ultralytics', and has no meaning here" if key in KEYS else suggest(key, ours)
