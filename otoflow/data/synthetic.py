"""Synthetic otoscopy images for the demo and the tests. They are realistic enough only to exercise the
code.
"""

import csv
import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageFilter

from otoflow.data.sources import DECLARATION_FILE, SYNTHETIC_MARKER
from otoflow.parallel import map_in_threads

IMAGE_SIZE = 256
PREVALENCE = {
    "acute_otitis_media": 0.25,
    "tympanosclerosis": 0.3,
    "tympanic_perforation": 0.22,
    "ventilation_tube": 0.2,
    "earwax_plug": 0.28,
}

NEW_SITE_PREVALENCE = {label: share * 0.8 for label, share in PREVALENCE.items()} | {
    "serous_otitis_media": 0.25
}
"""Includes a finding that PREVALENCE lacks, for an adaptation to learn."""

Plane = NDArray[np.floating]


@dataclass(frozen=True)
class Camera:
    tint: tuple[float, float, float] = (1, 1, 1)
    aperture: float = 0.95
    blur: float = 0.4
    noise: float = 3


CAMERAS = {
    "north": Camera(),
    "south": Camera(tint=(1.05, 0.92, 0.8), aperture=0.85, blur=0.8, noise=5),
    "east": Camera(tint=(0.88, 0.95, 1.08), aperture=1.0, blur=0.2, noise=2),
}


def generate_site(
    directory: Path,
    patient_count: int,
    camera: Camera = CAMERAS["north"],
    seed: int = 0,
    prevalence: Mapping[str, float] = PREVALENCE,
) -> Path:
    """Write a source with two or three images of one ear per patient, and a `labels.csv`.

    Return its directory. `prevalence` has the probability of each finding.
    """
    (directory / "images").mkdir(parents=True, exist_ok=True)
    (directory / DECLARATION_FILE).write_text("synthetic: true\n")

    def generate_patient(patient_index: int) -> list[tuple[str, str, str]]:
        rng = np.random.default_rng([seed, patient_index])
        findings = [label for label, probability in prevalence.items() if rng.random() < probability] or [
            "normal"
        ]
        ear = int(rng.integers(2**32))
        rows = []
        for frame in range(rng.integers(2, 4)):
            path = f"images/{seed}-{patient_index:04}-{frame}.jpg"
            (directory / path).write_bytes(render_ear_image(findings, ear, frame, camera))
            rows.append((path, ";".join(findings), f"patient-{seed}-{patient_index:04}"))
        return rows

    with (directory / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "labels", "patient"])
        for rows in map_in_threads(generate_patient, range(patient_count)):
            writer.writerows(rows)
    return directory


def render_ear_image(
    findings: Collection[str], ear: int, frame: int = 0, camera: Camera = CAMERAS["north"]
) -> bytes:
    """Return a synthetic JPEG. `ear` seeds the anatomy, and `frame` the otoscope's pose and lighting."""
    pose_rng = np.random.default_rng([ear, frame, 1])
    v, u = np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j].astype(np.float32)
    angle, zoom = pose_rng.uniform(-0.4, 0.4), pose_rng.uniform(0.9, 1.1)
    position = (u + 1j * v + complex(*pose_rng.uniform(-0.08, 0.08, 2))) * np.exp(1j * angle) / zoom
    colours = _compute_ear_colours(position.astype(np.complex64), findings, np.random.default_rng(ear))

    radius = np.hypot(u, v)[..., None]
    light = (
        pose_rng.uniform(0.88, 1.1) * (1 - 0.3 * radius**2) * ((camera.aperture - radius) / 0.04).clip(0, 1)
    )
    colours = (colours * camera.tint + pose_rng.normal(0, camera.noise, (IMAGE_SIZE, IMAGE_SIZE, 1))) * light
    image = Image.fromarray(colours.clip(0, 255).astype(np.uint8))
    buffer = io.BytesIO()
    image.filter(ImageFilter.GaussianBlur(camera.blur)).save(
        buffer, "JPEG", quality=90, comment=SYNTHETIC_MARKER
    )
    return buffer.getvalue()


def _compute_ear_colours(
    z: NDArray[np.complex64], findings: Collection[str], rng: np.random.Generator
) -> Plane:
    """Return colours [S, S, 3] at the points `z` of the complex plane, with the eardrum at the origin."""
    if rng.random() < 0.5:
        z = -z.conj()

    def generate_texture(frequency: float) -> Plane:
        ripples = [
            np.sin(frequency * (a * z.real + b * z.imag) + 9 * c) for a, b, c in rng.normal(size=(6, 3))
        ]
        return np.sum(ripples, 0) / 3

    def create_disc_mask(centre: complex, radius: float, roughness: float = 0, edge: float = 0.02) -> Plane:
        outline = radius * (1 + roughness * generate_texture(7)) if roughness else radius
        return ((outline - abs(z - centre)) / edge + 0.5).clip(0, 1)

    def create_streak_mask(direction: complex, length: float, width: float, flare: float = 0) -> Plane:
        along = z / direction
        across = np.exp(-((along.imag / (width + flare * abs(along.real))) ** 2))
        return across * (1 - abs(2 * along.real / length - 1) ** 4).clip(0, 1)

    def blend_colour(mask: Plane, colour: ArrayLike, texture: Plane | None = None) -> None:
        pigment = np.asarray(colour) * rng.uniform(0.94, 1.06, 3)
        shade = 1 if texture is None else 1 + texture[..., None]
        colours[...] += mask[..., None] * (pigment * shade - colours)

    colours = np.zeros((*z.shape, 3), np.float32)
    blend_colour(np.ones(z.shape, np.float32), (226, 160, 140), 0.06 * generate_texture(5))
    eardrum_radius = rng.uniform(0.52, 0.62)
    blend_colour(create_disc_mask(0, eardrum_radius + 0.06, edge=0.15), (150, 92, 84))
    if "acute_otitis_media" in findings:
        blend_colour(create_disc_mask(0, eardrum_radius, 0.04), (200, 58, 52), 0.08 * generate_texture(16))
        blend_colour(0.7 * create_disc_mask(0.05j, 0.22, edge=0.4), (238, 160, 96))
    else:
        blend_colour(create_disc_mask(0, eardrum_radius, 0.04), (165, 150, 155), 0.05 * generate_texture(6))
        blend_colour(0.7 * create_streak_mask(np.exp(0.9j), 0.45, 0.012, 0.2), (245, 245, 250))
    if "serous_otitis_media" in findings:
        blend_colour(
            0.8 * create_disc_mask(0, eardrum_radius) * (z.imag / 0.03 + 0.5).clip(0, 1), (214, 176, 70)
        )
    blend_colour(0.85 * create_streak_mask(np.exp(-1.2j), 0.5, 0.04), (232, 208, 190))

    lesion_centres = 0.3 * np.exp(1j * (rng.uniform(0, 2 * np.pi) + np.arange(3) * 2 * np.pi / 3))
    if "tympanosclerosis" in findings:
        blend_colour(
            create_disc_mask(lesion_centres[0], rng.uniform(0.15, 0.2), 0.35),
            (250, 248, 236),
            0.04 * generate_texture(40),
        )
    if "tympanic_perforation" in findings:
        blend_colour(create_disc_mask(lesion_centres[1], rng.uniform(0.12, 0.19), 0.1), (38, 12, 14))
    if "ventilation_tube" in findings:
        blend_colour(create_disc_mask(lesion_centres[2], 0.14), (48, 140, 205))
        blend_colour(create_disc_mask(lesion_centres[2], 0.055), (14, 24, 44))
    if "earwax_plug" in findings:
        wax_centre = 0.75 * np.exp(1j * rng.uniform(0, 2 * np.pi))
        blend_colour(
            create_disc_mask(wax_centre, rng.uniform(0.32, 0.4), 0.25),
            (156, 104, 26),
            0.3 * generate_texture(34),
        )
    return colours
