import sys
from itertools import combinations
from xml.etree import ElementTree

import pytest

import shuffledet
from tests.study.tiny import write_model


def test_every_layer_and_link_is_drawn_and_attention_is_marked(tmp_path):
    summary = shuffledet.summary("yolov8n", attention="shuffle@p3,p5", diagram=tmp_path / "net.svg")
    svg = ElementTree.parse(tmp_path / "net.svg")
    marked = [[text.text for text in g.findall("{*}text")] for g in svg.findall("{*}g[@class='attention']")]
    assert marked == [
        ["ShuffleAttention", "64 × 80 × 80", "15+"],
        ["ShuffleAttention", "256 × 20 × 20", "21+"],
    ]
    assert len(svg.findall("{*}path")) == sum(len(layer.sources) for layer in summary.layers[1:])

    boxes = [
        [float(r.get(key)) for key in ("x", "y", "width", "height")] for r in svg.findall("{*}g/{*}rect")
    ]
    assert len(boxes) == len(summary.layers)
    for (x1, y1, w1, h1), (x2, y2, w2, h2) in combinations(boxes, 2):
        assert x1 + w1 < x2 or x2 + w2 < x1 or y1 + h1 < y2 or y2 + h2 < y1


def test_a_name_stays_text_and_a_model_may_have_no_neck(tmp_path):
    name = "&amp;" if sys.platform == "win32" else "<b>&\x07"  # Windows has no file with those signs
    shuffledet.summary(write_model(tmp_path, name=f"{name}.yaml"), diagram=tmp_path / "net.svg")
    words = [text.text for text in ElementTree.parse(tmp_path / "net.svg").findall("{*}text")]
    assert words[0] == name.removesuffix("\x07")
    assert "Neck" not in words


def test_only_svg_is_written(tmp_path):
    with pytest.raises(shuffledet.InputError, match=r"must end in \.svg"):
        shuffledet.summary(write_model(tmp_path), diagram=tmp_path / "net.png")
