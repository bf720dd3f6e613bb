"""Draw the counting task: white pictures with one to five coloured shapes, each in its own cell of a grid."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE, CELLS = 512, 3
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
QUESTION = "How many items are there?"


def picture(count: int, chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen, cell = ImageDraw.Draw(image), SIDE / CELLS
    for place in chance.sample(range(CELLS**2), count):
        x, y = ((index + 0.5) * cell + chance.uniform(-15, 15) for index in divmod(place, CELLS))
        radius, colour = chance.uniform(35, 60), chance.choice(COLOURS)
        if sides := chance.choice((0, 3, 4)):
            pen.regular_polygon((x, y, radius), sides, fill=colour)
        else:
            pen.circle((x, y), radius, fill=colour)
    return image


def draw(folder: Path, split: str, pictures: int) -> None:
    chance, rows = random.Random(split), []
    (folder / split).mkdir(parents=True, exist_ok=True)
    for number in range(pictures):
        name, count = f"{split}/{number:03}.png", 1 + number % 5
        picture(count, chance).save(folder / name)
        rows.append({"prompt": f"<image>{QUESTION}", "images": [name], "answer": str(count)})
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--train", type=int, default=80, help="pictures to train on")
    parser.add_argument("--test", type=int, default=50, help="pictures that are held out")
    options = parser.parse_args()
    draw(options.to, "train", options.train)
    draw(options.to, "test", options.test)
