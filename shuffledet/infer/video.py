"""Reads and writes video, a frame at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from PIL import Image

from shuffledet.errors import InputError, needs_extra
from shuffledet.files import atomic_write

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"})
_TICK = Fraction(1, 90_000)


def read_frames(path: Path) -> Iterator[tuple[Image.Image, float]]:
    """Each upright frame, and its time in seconds."""
    with needs_extra("video"):
        import av
    try:
        # Given an open file, FFmpeg cannot take the name for an address; nor may a playlist inside name one.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            for number, frame in enumerate(container.decode(stream)):
                seconds = number / float(stream.guessed_rate or 25) if frame.time is None else frame.time
                image = Image.fromarray(frame.to_ndarray(format="rgb24"))
                yield image.rotate(frame.rotation, expand=True) if frame.rotation else image, seconds
    except (av.FFmpegError, IndexError) as error:
        raise InputError(f"{path}: cannot be read as a video; it may be truncated") from error


@contextmanager
def video_writer(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yields a function that adds a frame at a time in seconds."""
    with needs_extra("video"):
        import av
    with atomic_write(path) as temporary, av.open(str(temporary), "w") as container:
        stream = container.add_stream("h264", options={"preset": "veryfast"})
        stream.codec_context.time_base = _TICK
        latest = -1

        def write(image: Image.Image, seconds: float) -> None:
            nonlocal latest
            if latest < 0:
                stream.width, stream.height = (
                    side + side % 2 for side in image.size
                )  # H.264 needs even sides
            frame = av.VideoFrame.from_image(image)
            frame.pts = latest = max(round(seconds / _TICK), latest + 1)
            frame.time_base = _TICK
            container.mux(stream.encode(frame))

        yield write
        if latest < 0:
            raise InputError(f"{path.name}: the video has no frames")
        container.mux(stream.encode())
