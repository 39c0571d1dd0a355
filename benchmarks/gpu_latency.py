"""The network's latency for one image on a GPU, in both tools, and `bench`'s clock against the profiler's.

python benchmarks/gpu_latency.py [--model yolo11n]
"""

import argparse

import torch
from common import ours, peer
from torch.profiler import ProfilerActivity, profile

from shuffledet.engines.pytorch import TorchEngine
from shuffledet.weights.loading import open_model

PEER_MODES = {"default": {}, "fp16, compiled": {"quantize": 16, "compile": "reduce-overhead"}}
CALLS = 100


def peer_ms(model: str, options: dict) -> float:
    return peer(f"""
import numpy as np
model, image = YOLO("{model}.yaml"), np.random.randint(256, size=(640, 640, 3), dtype=np.uint8)
times = [model.predict(image, verbose=False, **{options!r})[0].speed["inference"] for _ in range({2 * CALLS})]
print(np.median(times[{CALLS}:]))
""").answer


def profiled_ms(model: str, precision: str) -> float:
    """From the start of a call's first kernel to the end of its last."""
    engine = TorchEngine(open_model(model), torch.device("cuda", 0), precision, graph=True)
    images, spans = engine.prepare(torch.randint(256, (1, 640, 640, 3), dtype=torch.uint8)), []
    for _ in range(15):
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            engine.propose(images, 0.25)
        times = [event.time_range for event in trace.events() if event.device_type.name == "CUDA"]
        spans.append(max(time.end for time in times) - min(time.start for time in times))
    return min(spans) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="yolo11n")
    model = parser.parse_args().model
    for name, options in PEER_MODES.items():
        print(f"the peer, {name}: {peer_ms(model, options):.2f} ms", flush=True)
    for precision in ("fp32", "fp16"):
        variants = "--attention=none", "--attention=shuffle", "--graph"
        run = ours(
            "bench", model, *variants, device="cuda", precision=precision, warmup=10, runs=CALLS, json=True
        )
        plain, shuffle = (result["network_ms"] for result in run.answer["results"])
        print(
            f"shuffledet, {precision}: {plain:.2f} ms, and {profiled_ms(model, precision):.2f} by the profiler; "
            f"ShuffleAttention adds {shuffle / plain - 1:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
