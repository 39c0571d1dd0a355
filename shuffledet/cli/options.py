"""The flags that several commands share, spelled once."""

from collections import Counter
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from shuffledet.errors import InputError

ModelArgument = Annotated[
    str, Argument(help="A built-in name (yolo11n, yolov8s-seg), a model YAML or weights.")
]
WeightsArgument = Annotated[str, Argument(help="A .safetensors, .pt or .onnx file, or hf://OWNER/REPO/FILE.")]

Cfg = Annotated[str | None, Option(metavar="FILE", help="A YAML of settings. Flags override it.")]
Model = Annotated[
    str | None, Option(help="A built-in name, a YAML, weights or FILE.py:FUNCTION.  [default: yolo11n]")
]
Data = Annotated[str | None, Option(help="A dataset's YAML, folder or COCO JSON, or `shapes`.")]
Weights = Annotated[str | None, Option(metavar="FILE", help="Start from these weights.")]
Out = Annotated[
    str | None, Option(metavar="DIR", help="Where to write.  [default: a new folder under runs/]")
]
Attention = Annotated[
    str | None,
    Option(metavar="NAME[@SITES]", help="Add modules: shuffle, shuffle@p3,p4,p5, se:8@p3+cbam@p5."),
]
Attentions = Annotated[
    list[str] | None, Option(metavar="NAME[@SITES]", help="A variant with this module. Repeatable.")
]
Backbone = Annotated[
    str | None,
    Option(metavar="NAME", help="A pretrained backbone: dinov2, mobilenetv4, a timm name or a folder."),
]
Teacher = Annotated[
    str | None, Option(metavar="WEIGHTS", help="Learn from this stronger model too, or from dinov2.")
]
Unlabelled = Annotated[str | None, Option(metavar="DIR", help="More images, for the teacher to teach on.")]
Scale = Annotated[str | None, Option(help="Which of a model file's scales: n, s, m, l or x.")]
Nc = Annotated[int | None, Option(help="The number of classes.")]
Classes = Annotated[
    str | None,
    Option(metavar="A,B,NEW=C+D", help="Keep only these of the dataset's classes, and merge those with a +."),
]
Imgsz = Annotated[int | None, Option(help="The long side, in pixels.  [default: the weights', else 640]")]
Batch = Annotated[int | None, Option(help="Images in a batch.")]
Epochs = Annotated[int | None, Option(help="Passes over the data.  [default: from its size]")]
Lr = Annotated[float | None, Option(help="The peak learning rate.")]
Seed = Annotated[int | None, Option(help="Decides the starting weights, the order and the augmentation.")]
Freeze = Annotated[str | None, Option(metavar="ROWS", help="Hold `backbone`, or the first N rows, still.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda, cuda:1, 0 or mps; to train, also 0,1.")]
Graph = Annotated[bool | None, Option("--graph", help="Record the work as a CUDA graph.")]
Precision = Annotated[str | None, Option(help="fp32, bf16, fp16 or auto.")]
Plugin = Annotated[
    list[str] | None, Option(metavar="FILE.py", help="Load your own modules, blocks or heads.")
]
Prompt = Annotated[list[str] | None, Option(metavar="TEXT", help="A class for a YOLOE model. Repeatable.")]
Encoder = Annotated[
    str | None, Option(help="YOLOE's text encoder: a hub name, a folder or a JSON of vectors.")
]
Tile = Annotated[
    int | None, Option(metavar="PIXELS", help="Look at a large image in overlapping tiles of this size.")
]
MaxDet = Annotated[int | None, Option(help="The most detections in an image.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on stdout.")]


class Command(TyperCommand):
    """Refuses a flag that takes one value and is given twice, where the parser would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, typed = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(typed).items():
            is_switch = getattr(flag, "is_flag", False) and not flag.secondary_opts
            if count > 1 and not flag.multiple and not is_switch:
                raise InputError(f"{flag.opts[0]} is given twice, but {ctx.info_name} takes only one")
        return super().parse_args(ctx, args)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's `arguments` that were typed. The others are left to the function's own defaults."""
    own = ("as_json", "pairs")  # the command reads these itself
    return {name: value for name, value in arguments.items() if value is not None and name not in own}


def with_settings(pairs: list[str] | None, flags: dict[str, Any]) -> dict[str, Any]:
    from shuffledet.settings.config import parse_pairs

    settings = parse_pairs(pairs or [])
    if twice := sorted(settings.keys() & flags.keys()):
        raise InputError(f"{twice[0]} is given twice, as a flag and by --set")
    return settings | flags
