"""Procedural eardrums with textbook findings, under widely varied optics. They use no patient data."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFilter

from otoflow.array_types import Floats
from otoflow.images.decode import Pixels

_SIDE = 160
FINDINGS = ("normal", "inflammation", "plaque", "perforation", "wax", "effusion")
FINDING_BY_LABEL = {
    "normal": "normal",
    "acute_otitis_media": "inflammation",
    "tympanosclerosis": "plaque",
    "tympanic_perforation": "perforation",
    "chronic_otitis_media": "perforation",
    "earwax_plug": "wax",
    "serous_otitis_media": "effusion",
}
"""The generated finding that resembles each label of the default taxonomy, where one does."""


class _EarCanvas:
    """Colours [_SIDE, _SIDE, 3] over the complex plane, in which the eardrum is about the unit disc."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        y, x = np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j].astype(np.float32)
        self.image_radii = np.hypot(x, y)
        points = (x + 1j * y - complex(*rng.normal(0, 0.13, 2))) * complex(np.exp(1j * rng.normal(0, 0.6)))
        points = points.real * rng.choice([-1, 1]).item() * rng.uniform(1, 1.25) + 1j * points.imag
        warp = self.generate_noise(4) + 1j * self.generate_noise(4)
        self.points = points / rng.uniform(0.45, 0.9) + 0.06 * warp
        self.colours = np.zeros((_SIDE, _SIDE, 3), np.float32)

    def generate_noise(self, *grid_sizes: int) -> Floats:
        """Return smooth noise [_SIDE, _SIDE], with one octave for each of `grid_sizes`."""
        total = np.zeros((_SIDE, _SIDE), np.float32)
        for size in grid_sizes:
            octave = Image.fromarray(self.rng.standard_normal((size, size), np.float32))
            total += np.asarray(octave.resize((_SIDE, _SIDE))) * (grid_sizes[0] / size) ** 0.6
        return total

    def create_disc(self, centre: complex, radius: float, edge: float, roughness: float = 0.03) -> Floats:
        """Return the mask of an irregular disc, whose opacity falls to 0 over the distance `edge`."""
        outline = radius + roughness * self.generate_noise(6, 16)
        return ((outline - abs(self.points - centre)) / edge + 0.5).clip(0, 1)

    def create_ray(self, angle: float, length: float, width: float, flare: float = 0) -> Floats:
        """Return the mask of a ray from the umbo, which widens by `flare` per unit of length."""
        along = self.points * complex(np.exp(-1j * angle))
        across = np.exp(-((along.imag / (width + flare * abs(along.real))) ** 2))
        return across * (1 - np.square(np.square(2 * along.real / length - 1))).clip(0, 1)

    def create_strands(self, count: int | np.integer, curl: float) -> Floats:
        """Return the mask of `count` thin random walks, which depict vessels or hairs."""
        image = Image.new("L", (2 * _SIDE, 2 * _SIDE))
        draw = ImageDraw.Draw(image)
        for _ in range(count):
            strides = self.rng.normal(0, 7, 2) + self.rng.normal(0, curl, (self.rng.integers(4, 14), 2))
            vertices = self.rng.normal(_SIDE, _SIDE / 2, 2) + strides.cumsum(0)
            draw.line(
                vertices.ravel().tolist(), int(self.rng.integers(80, 256)), int(self.rng.integers(1, 4))
            )
        return np.asarray(image.reduce(2), np.float32) / 255

    def sample_point(self, min_radius: float, max_radius: float) -> complex:
        return complex(self.rng.uniform(min_radius, max_radius) * np.exp(2j * np.pi * self.rng.random()))

    def paint(self, mask: Floats, colour: ArrayLike, min_opacity: float = 1, texture: float = 0) -> None:
        """Blend a random variation of `colour` into `mask`. `texture` is its brightness's relative stddev."""
        pigment = (np.exp(self.rng.normal(0, 0.1) + self.rng.normal(0, 0.05, 3)) * colour).astype(np.float32)
        if texture:
            noise = texture * self.rng.uniform(0.4, 1.4) * self.generate_noise(6, 16, 45)
            pigment = pigment * np.exp(noise[..., None] * np.array([0.8, 1, 1.1], np.float32))
        self.colours += (self.rng.uniform(min_opacity, 1) * mask)[..., None] * (pigment - self.colours)


def generate_public_ear(seed: int, size: int) -> Pixels:
    """Return the image for `seed`, shape [size, size, 3]. Consecutive seeds cycle through `FINDINGS`."""
    canvas = _EarCanvas(np.random.default_rng(seed))
    finding = FINDINGS[seed % len(FINDINGS)]
    _paint_eardrum(canvas, finding)
    _paint_lesions(canvas, finding)
    _paint_canal(canvas, finding)
    return np.asarray(_apply_optics(canvas).resize((size, size)))


def _paint_eardrum(canvas: _EarCanvas, finding: str) -> None:
    rng = canvas.rng
    canvas.paint(np.ones((_SIDE, _SIDE), np.float32), (205, 150, 130), texture=0.06)
    canvas.paint(canvas.create_disc(0, 1.05, 0.3), (160, 95, 85), 0.1)
    eardrum = canvas.create_disc(0, 0.95, rng.uniform(0.05, 0.3))
    if finding == "inflammation":
        canvas.paint(canvas.create_disc(0, 1.1, 0.5), (190, 80, 70), 0.6, 0.08)
        for _ in range(rng.integers(1, 4)):
            bulge = canvas.create_disc(canvas.sample_point(0.1, 0.5), rng.uniform(0.3, 0.6), 0.5)
            canvas.paint(bulge, (220, 175, 135), 0.3, 0.06)
        canvas.paint(canvas.create_disc(0, 0.12, 0.3), (130, 50, 45), 0)
        canvas.paint(eardrum * canvas.create_strands(rng.integers(60), 4), (165, 45, 45), 0.3)
        return
    canvas.paint(eardrum, (125, 118, 120), 0.7, 0.07)
    canvas.paint(canvas.create_disc(canvas.sample_point(0, 0.5), 0.4, 0.6), (165, 135, 115), 0)
    if finding == "effusion":
        level = (canvas.points.imag * 10 + rng.uniform(0, 12)).clip(0, 1)
        canvas.paint(eardrum * level, (175, 125, 60), 0.4, 0.06)
    canvas.paint(canvas.create_ray(-1.2, 1.3, 0.12, 0.15), (190, 105, 95), 0)
    canvas.paint(canvas.create_ray(-1.2, 0.9, rng.uniform(0.05, 0.1)), (220, 195, 175), 0.5)
    canvas.paint(canvas.create_disc(0.28 - 0.72j, 0.08, 0.12), (235, 220, 200), 0.2)
    reflex = canvas.create_ray(rng.normal(0.9, 0.2), rng.uniform(0.4, 0.9), 0.02, rng.uniform(0.08, 0.3))
    canvas.paint((reflex * (1 + 0.6 * canvas.generate_noise(35))).clip(0, 1), (240, 242, 250), 0.1)
    canvas.paint(canvas.create_strands(rng.integers(20), 4), (170, 65, 60), 0.2)


def _paint_lesions(canvas: _EarCanvas, finding: str) -> None:
    rng = canvas.rng
    if finding == "plaque" or (finding == "perforation" and rng.random() < 0.4):
        for _ in range(rng.integers(1, 4)):
            centre, radius = canvas.sample_point(0.35, 0.65), rng.uniform(0.15, 0.4)
            plaque = canvas.create_disc(centre, radius, rng.uniform(0.04, 0.25), 0.08)
            canvas.paint(plaque * canvas.create_disc(0, 0.9, 0.1), (225, 218, 205), 0.5, 0.05)
    if finding == "perforation":
        centre, radius = canvas.sample_point(0, 0.45), rng.uniform(0.15, 0.6)
        canvas.paint(canvas.create_disc(centre, radius + 0.25, 0.3), (205, 150, 135), 0.2, 0.1)
        hole = canvas.create_disc(centre, radius, 0.04)
        canvas.paint(hole, (55, 22, 22), 0.9, 0.2)
        mucosa = canvas.create_disc(centre + canvas.sample_point(0, 0.2), 0.7 * radius, 0.3)
        canvas.paint(hole * mucosa, (180, 95, 85), 0, 0.15)
    if finding in ("perforation", "inflammation") or rng.random() < 0.3:
        highlights = 3 * (canvas.generate_noise(12, 60) - rng.uniform(2, 3.2))
        canvas.paint(highlights.clip(0, 1), (250, 250, 250), 0.6)


def _paint_canal(canvas: _EarCanvas, finding: str) -> None:
    rng = canvas.rng
    wall = 1 - canvas.create_disc(canvas.sample_point(0, 0.6), rng.uniform(1, 1.6), rng.uniform(0.05, 0.4))
    canvas.paint(wall, (220, 170, 150), 0.6, 0.06)
    wax_colours = np.array([(190, 135, 55), (125, 68, 28), (60, 32, 20), (205, 175, 120)])
    for _ in range(rng.poisson(1)):
        flake = canvas.create_disc(canvas.sample_point(0.9, 1.5), rng.uniform(0.05, 0.35), 0.08, 0.1)
        canvas.paint(flake, rng.choice(wax_colours), 0.5, 0.15)
    if finding == "wax":
        for radius in rng.uniform(0.6, 1.2) * np.array([1, 0.6, 0.35]):
            plug = canvas.create_disc(canvas.sample_point(0, 0.6), radius, rng.uniform(0.04, 0.3), 0.12)
            canvas.paint(plug, rng.choice(wax_colours, p=(0.3, 0.35, 0.25, 0.1)), 0.85, 0.25)
        canvas.paint((2 * (canvas.generate_noise(14, 70) - rng.uniform(1.8, 3))).clip(0, 1), (245, 235, 215))
    if rng.random() < 0.5:
        hair_colour = (225, 205, 185) if rng.random() < 0.6 else (50, 35, 30)
        canvas.paint(canvas.create_strands(rng.integers(15), 1.5), hair_colour, 0.3)


def _apply_optics(canvas: _EarCanvas) -> Image.Image:
    """Return the canvas under a random camera's lighting, white balance, aperture, focus and sensor noise."""
    rng, radii = canvas.rng, canvas.image_radii
    light = np.exp(
        rng.normal(-0.05, 0.2) + 0.15 * canvas.generate_noise(3) - rng.uniform(-0.2, 0.8) * radii**2
    )
    aperture = ((rng.uniform(0.85, 1.2) - radii) / rng.uniform(0.01, 0.2)).clip(0, 1)
    grey = canvas.colours.mean(2, keepdims=True)
    colours = (grey + rng.uniform(0.55, 1.25) * (canvas.colours - grey)) * np.exp(rng.normal(0, 0.06, 3))
    colours = colours * light[..., None] + rng.exponential(1.5) * canvas.generate_noise(110)[..., None]
    image = Image.fromarray((colours * aperture[..., None]).clip(0, 255).astype(np.uint8))
    return image.filter(ImageFilter.GaussianBlur(rng.exponential(0.6)))
