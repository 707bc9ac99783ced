"""Time and memory to answer a 1080p clip: python -m benchmarks.model.clip_speed MODEL_DIRECTORY IMAGE

The clip is H.264 at 30 frames a second and 10 Mbit/s, of IMAGE with tremor and sensor noise. It has a
keyframe every second, as cameras write, or every 250 frames. A longer clip shows whether memory grows.
IMAGE should be an ear that the model answers as a still; `labels` shows the answer for each clip.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from benchmarks.harness import measure_command
from otoflow.model.directory import ModelDirectory
from otoflow.model.predictor import Predictor

FRAME_RATE = 30
SECONDS = 10
WIDTH, HEIGHT = 1920, 1080
TREMOR_PIXELS = 20


def write_clip(image_path: Path, clip_path: Path, keyframe_interval: int) -> None:
    rng = np.random.default_rng(0)
    padded_size = (WIDTH + 2 * TREMOR_PIXELS, HEIGHT + 2 * TREMOR_PIXELS)
    scene = np.asarray(ImageOps.pad(Image.open(image_path).convert("RGB"), padded_size))
    noisy_scenes = [
        scene.clip(0, 249) + rng.integers(0, 7, (*scene.shape[:2], 1), np.uint8) for _ in range(7)
    ]
    with av.open(clip_path, "w") as output:
        options = {"preset": "superfast", "b": "10M", "g": str(keyframe_interval)}
        stream = output.add_stream("libx264", FRAME_RATE, options=options, width=WIDTH, height=HEIGHT)
        for index in range(FRAME_RATE * SECONDS):
            top, left = (TREMOR_PIXELS * (1 + np.sin([index / 7, index / 11]))).astype(int)
            pixels = noisy_scenes[index % len(noisy_scenes)][top : top + HEIGHT, left : left + WIDTH]
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))))
        output.mux(stream.encode())


def repeat_clip(clip_path: Path, repeat_count: int, output_path: Path) -> None:
    """Write the packets of `clip_path` `repeat_count` times, without encoding them again."""
    with av.open(output_path, "w") as output:
        for repeat in range(repeat_count):
            with av.open(clip_path) as source:
                stream = source.streams.video[0]
                output_stream = output.streams[0] if repeat else output.add_stream_from_template(stream)
                for packet in source.demux(stream):
                    if packet.size:
                        packet.pts += repeat * stream.duration
                        packet.dts += repeat * stream.duration
                        packet.stream = output_stream
                        output.mux(packet)


def measure_clip(model_path: Path, clip_path: Path, repeat_count: int = 2) -> dict[str, object]:
    """Return the best times with a loaded model, as in a server, and the usage of one whole command."""
    predictor, data = Predictor(ModelDirectory.open(model_path)), clip_path.read_bytes()
    timings = []
    for _ in range(repeat_count):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        prediction = predictor.predict(data)
        timings.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    wall_seconds, cpu_seconds = np.min(timings, 0).tolist()
    usage = measure_command(
        [sys.executable, "-m", "otoflow_cli", "predict", clip_path, "--model", model_path]
    )
    values = {
        "file_mb": len(data) / 2**20,
        "loaded_seconds": wall_seconds,
        "loaded_cpu_seconds": cpu_seconds,
        "command_seconds": usage.wall_seconds,
        "command_cpu_seconds": usage.cpu_seconds,
        "command_peak_mb": usage.peak_mb,
    }
    answer = {"labels": prediction.labels, "review_reason": prediction.review_reason}
    return {**answer, **{name: round(value, 2) for name, value in values.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        paths = {name: Path(directory, f"{name}.mp4") for name in ("camera", "camera_40_s", "few_keyframes")}
        write_clip(arguments.image, paths["camera"], FRAME_RATE)
        repeat_clip(paths["camera"], 4, paths["camera_40_s"])
        write_clip(arguments.image, paths["few_keyframes"], 250)
        for name, path in paths.items():
            print(json.dumps({"clip": name} | measure_clip(arguments.model_directory, path)), flush=True)


if __name__ == "__main__":
    main()
