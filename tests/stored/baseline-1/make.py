"""The maker of the baseline beside it, which commit 6155cc7 wrote with `python make.py FOLDER`.

That release cropped images of the model's size and ignored EXIF, and either changes this model's answers. It
also doubted a copy, a stray file and a transparent image. The files are written by hand, so that no library
version changes their bytes.
"""

import os
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch

SIDE = 72
UPSIDE_DOWN = b"II*\0" + struct.pack("<IHHHIII", 8, 1, 274, 3, 1, 3, 0)


class TopLeft(torch.nn.Module):
    def forward(self, pixels):
        return 20 * pixels[:, :, :2, :2].mean((2, 3))


def png(pixels, exif=b""):
    def chunk(kind, content):
        body = kind + content
        return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    stored = b"\x78\x01\x01" + struct.pack("<HH", len(rows), len(rows) ^ 0xFFFF) + rows
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", SIDE, SIDE, 8, 6, 0, 0, 0))
        + (chunk(b"eXIf", exif) if exif else b"")
        + chunk(b"IDAT", stored + struct.pack(">I", zlib.adler32(rows)))
        + chunk(b"IEND", b"")
    )


def write_images():
    """Only a patch just inside the top left corner has the colour of the class."""
    for label, name in enumerate("abc"):
        Path("own", name).mkdir(parents=True)
        for number in range(6):
            pixels = np.full((SIDE, SIDE, 4), number, np.uint8)
            pixels[..., (label + 1) % 3] = 200
            pixels[3:20, 3:20, :3] = 200 * np.eye(3)[label]
            pixels[..., 3] = 255 - (number == 1)
            Path("own", name, f"{number}.png").write_bytes(png(pixels, UPSIDE_DOWN if number == 2 else b""))
    Path("own/a/copy.png").write_bytes(Path("own/a/0.png").read_bytes())
    Path("own/a/stray.xyz").write_text("x")
    return "own"


if __name__ == "__main__":
    import benchbench
    from benchbench._cli import main

    target = Path(sys.argv[1]).resolve()
    os.chdir(tempfile.mkdtemp())
    stated = {"mean": 0, "std": 1, "channels": "rgb", "interpolation": "bilinear", "input_size": SIDE}
    print(benchbench.evaluate(TopLeft(), {"custom": write_images()}, out="run", workers=0, **stated))
    main(["baseline", "run", "--out", str(target)])
