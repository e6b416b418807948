"""Copy the examples from demos/ into their pages, run them, and save their pictures.

./run python docs/gallery/redraw.py [NAME ...]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from bayes_fem.app.commands.init import EXAMPLES, example_file, example_text

GALLERY = Path(__file__).parent
FIGURES = GALLERY.parent / "figures"
WIDTH = 1200
# Any other figure is the picture of its own name that a script draws, or else posterior.png.
PICTURES = {"aquifer": "diffusivity.png", "example1_contraction": "contraction.png"}


def save_small(picture: Image.Image, path: Path) -> None:
    """Save with a palette, which takes a quarter of the space."""
    picture = picture.convert("RGB")
    picture.thumbnail((WIDTH, 2 * WIDTH), Image.Resampling.LANCZOS)
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(path, optimize=True)


def redraw(name: str, folder: Path) -> None:
    """Bring one page and its figures up to date, working in an empty `folder`."""
    page, example = GALLERY / f"{name}.md", example_text(example_file(name))
    listing = r"(?s)(```(?:toml|python)\n).*?```"
    text = re.sub(listing, lambda old: f"{old[1]}{example}```", page.read_text())
    page.write_text(text)
    for commands in re.findall(r"(?s)```sh\n(.*?)```", text):
        subprocess.run(
            ["bash", "-ec", commands.replace("mpirun -n 2 ", "")], cwd=folder, check=True
        )
    for figure in re.findall(r"\.\./figures/(\w+)\.png", text):
        drawn = f"{figure}.png" if "```python" in text else PICTURES.get(figure, "posterior.png")
        (picture,) = folder.rglob(drawn)
        save_small(Image.open(picture), FIGURES / f"{figure}.png")


if __name__ == "__main__":
    for name in sys.argv[1:] or EXAMPLES:
        with tempfile.TemporaryDirectory() as folder:
            redraw(name, Path(folder))
