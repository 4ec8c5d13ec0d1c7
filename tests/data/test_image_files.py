"""The model must see the pixels that a viewer shows, or the result must say that it did not."""

import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, features

from benchbench import BenchbenchError, check, evaluate, load_result
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.decode import pixels as deep_images
from benchbench._data.decode.pixels import read_facts, read_image, row_checksum
from benchbench._results.image_facts import Trait
from tests.support.containers import as_tar
from tests.support.networks import ColourReader
from tests.support.own_sets import StrongestChannel, own_set, run_own, tinted
from tests.support.paths import STORED
from tests.support.samples import noise, read_colours, save, showing, val_id

LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)


def encoded(values, kind, **options):
    file = io.BytesIO()
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        encoded(LEVELS.astype(np.uint16) * 257, "PNG"),
        encoded(LEVELS.astype(np.uint16) * 257, "TIFF"),
        encoded((LEVELS.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        encoded(LEVELS.astype(np.float32) / 255, "TIFF"),
        encoded(LEVELS.astype(np.float32), "TIFF"),
        encoded(LEVELS.astype(np.int32), "TIFF"),
        b"P5 16 16 65535\n" + (LEVELS.astype(np.uint16) * 257).astype(">u2").tobytes(),
        b"P5 16 16 1020\n" + (LEVELS.astype(np.uint16) * 4).astype(">u2").tobytes(),
        encoded(LEVELS, "TGA"),
        encoded(LEVELS, "PCX"),
    ],
    ids=range(10),
)
def test_every_depth_and_format_gives_the_same_grey_levels(content):
    assert np.array_equal(read_image(content)[0], np.dstack([LEVELS] * 3))


@pytest.mark.parametrize(
    "values",
    [np.float32([[0, 3.5]]), np.float32([[-1, 1]]), np.float32([[0, np.nan]]), np.int32([[0, 4000]])],
)
def test_a_range_that_cannot_be_known_is_refused(values):
    with pytest.raises(UnreadableImage, match="nothing says which range"):
        read_image(encoded(values, "TIFF"))


def test_formats_that_need_another_program_or_plugin_are_named():
    with pytest.raises(UnreadableImage, match="not an image"):
        read_image(encoded(noise(0, (8, 8)), "EPS"))
    with pytest.raises(UnreadableImage, match=r"HEIC.*pillow-heif"):
        read_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
def test_avif_files_are_scored():
    own_set(each=1)
    save("own/a/wrong.avif", tinted(1, 5), format="AVIF")
    benchmark = run_own(strict=True).benchmarks["custom"]
    assert (benchmark.images, benchmark.metrics["top1"].value) == (4, 75)


def notes(benchmark):
    return [notice.text for notice in benchmark.notices if notice.kind == "note"]


def with_orientation(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_is_applied_as_pillow_does(kind, orientation):
    content = encoded(noise(0, (12, 8)), kind, exif=with_orientation(orientation))
    image, facts = read_image(content, "apply")
    assert np.array_equal(image, ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert np.array_equal(read_image(content, "ignore")[0], Image.open(io.BytesIO(content)).convert("RGB"))
    assert read_facts(content, "apply") == facts


class TopLeft(StrongestChannel):
    def forward(self, pixels):
        return super().forward(pixels[:, :, :8, :8])


@pytest.fixture
def _upside_down():
    """Two more images of class a, whose red half is on top only once they are turned."""
    own_set(each=2)
    for number in (8, 9):
        image = tinted(2, number)
        image.paste(tinted(0, number).crop((0, 0, 32, 16)), (0, 16))
        save(f"own/a/{number}.png", image, exif=with_orientation(3))


@pytest.mark.usefixtures("_upside_down")
@pytest.mark.parametrize("container", ["own", "own.tar.gz"])
@pytest.mark.usefixtures("without_recheck")
def test_photographs_are_turned_upright_and_only_they_are_scored_again(container):
    as_tar("own.tar.gz", {str(file): file.read_bytes() for file in Path("own").glob("*/*")}, "gz")
    for _ in range(2):  # The second time, from stored rows.
        benchmark = run_own(container, before := TopLeft(), strict=True).benchmarks["custom"]
        assert (benchmark.metrics["top1"].value, benchmark.exif, benchmark.warnings) == (100, "apply", [])
        assert notes(benchmark)[0].startswith("2 of 8 images (such as a/8.png) have an EXIF orientation")
    shutil.copytree("run", "upright")
    benchmark = run_own(container, model := TopLeft(), exif="ignore", strict=True).benchmarks["custom"]
    assert (benchmark.metrics["top1"].value, benchmark.exif, benchmark.warnings) == (75, "ignore", [])
    assert model.images - before.images == 2
    with pytest.raises(BenchbenchError, match="only one run applied its EXIF orientation"):
        check("run", "upright")


@pytest.mark.usefixtures("_upside_down")
def test_computed_benchmarks_and_written_sets_follow_exif(cli):
    options = {"benchmarks": "low-pass", "low_pass_radii": "30"}
    for exif, top1 in ((None, 100), ("ignore", 75), ("apply", 100)):
        assert (
            run_own(model=TopLeft(), exif=exif, **options).benchmarks["low-pass"].metrics["top1"].value
            == top1
        )
    command = ["data", "corrupt", "own", "--corruptions=brightness", "--severities=1"]
    assert cli(*command, "--out=plain", "--exif=ignore")[0] == 0
    assert "Turned 2 images upright" in cli(*command, "--out=turned")[2]
    corners = [np.asarray(Image.open(f"{out}/brightness/1/a/8.png"))[0, 0] for out in ("plain", "turned")]
    assert [corner.argmax() for corner in corners] == [2, 0]
    assert "another --exif" in cli(*command, "--out=plain")[2]
    shifted = run_own(model=TopLeft(), shifts={"again": "own"}, accept="copies")
    assert shifted.benchmarks["again"].metrics["top1"].value == 100


def test_official_sets_ignore_exif_without_a_word():
    save(f"val/{val_id(3, 1)}", showing(3), exif=with_orientation(6))
    assert read_colours({"imagenet": "val"}).benchmarks["imagenet"].warnings == []


def test_transparent_pixels_are_counted_and_an_opaque_alpha_channel_is_not():
    own_set(each=1)
    for name, alpha in (("opaque", 255), ("faint", 254), ("clear", 0)):
        image = tinted(0, alpha).convert("RGBA")
        image.putpixel((0, 0), (0, 0, 0, alpha))
        save(f"own/a/{name}.png", image)
    save("own/a/palette.gif", tinted(0, 7).quantize(), format="GIF", transparency=0)
    benchmark = run_own(strict=True).benchmarks["custom"]
    assert notes(benchmark)[0].startswith("3 of 7 images (such as a/clear.png) have transparent pixels")
    assert benchmark.warnings == []


def colour_png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    header = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"IDAT" + rows, b"IEND")))


def tiff(values, *, has_planes=False, order="<", deflates=False, **more_tags):
    """H x W x bands values of 16 bits. Tags are given as _NUMBER=value."""
    bands = values.shape[2]
    strips = [
        part.astype(f"{order}u2").tobytes()
        for part in (values.transpose(2, 0, 1) if has_planes else [values])
    ]
    strips = list(map(zlib.compress, strips)) if deflates else strips
    starts = np.cumsum([8, *map(len, strips)]).tolist()
    tags = {256: 16, 257: 16, 258: [16] * bands, 259: 8 if deflates else 1, 262: 2 if bands >= 3 else 1}
    tags |= {273: starts[:-1], 277: bands, 278: 16, 279: [*map(len, strips)], 284: 1 + has_planes}
    tags |= {int(name[1:]): value for name, value in more_tags.items()}
    lists, entries = b"", b""
    for tag, value in sorted(tags.items()):
        items = value if isinstance(value, list) else [value]
        packed = struct.pack(f"{order}{len(items)}H", *items)
        place = (
            packed.ljust(4, b"\0") if len(packed) <= 4 else struct.pack(f"{order}I", starts[-1] + len(lists))
        )
        lists, entries = lists + packed, entries + struct.pack(f"{order}HHI", tag, 3, len(items)) + place
    header = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", starts[-1] + len(lists))
    return header + b"".join(strips) + lists + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


COLOURS = np.dstack([LEVELS, LEVELS.T, 255 - LEVELS])
WRITERS = {
    "grey PNG": lambda values: encoded(values[..., 0], "PNG"),
    "grey PGM": lambda values: b"P5 16 16 65535\n" + values[..., 0].astype(">u2").tobytes(),
    "grey TIFF": lambda values: tiff(values[..., :1]),
    "grey plane": lambda values: tiff(values[..., :1], has_planes=True, order=">"),
    "PNG": colour_png,
    "TIFF": tiff,
    "deflated TIFF": lambda values: tiff(values, deflates=True, order=">"),
    "planes": lambda values: tiff(values, has_planes=True),
    "big-endian planes": lambda values: tiff(values, has_planes=True, order=">"),
}


def with_bits(bits):
    return (COLOURS / 255 * (2**bits - 1)).round().astype(np.uint16)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_stated_bit_depth_gives_every_level(kind, bits):
    expected = np.dstack([LEVELS] * 3) if "grey" in kind else COLOURS
    content = WRITERS[kind](with_bits(bits))
    assert np.array_equal(read_image(content, None, bits)[0], expected)
    assert bool(read_image(content)[1].traits & Trait.NARROW_RANGE) == (bits < 16)
    with pytest.raises(BenchbenchError, match="9 bits end at 511"):
        read_image(content, None, 9)


def test_16_bit_colour_keeps_pillows_pixels_and_checksum():
    for content in (colour_png(with_bits(16)), tiff(with_bits(16), has_planes=True, deflates=True)):
        image, facts = read_image(content)
        assert np.array_equal(image, COLOURS)
        assert row_checksum(content, facts) == checksum(content)
    with pytest.raises(UnreadableImage, match="compressed colour planes"):
        read_image(tiff(with_bits(12), has_planes=True, deflates=True), None, 12)


def test_a_range_that_the_file_states_is_followed():
    grey = with_bits(12)[..., :1]
    for content, bits in (
        (tiff(grey, _281=4095), None),
        (b"P5 16 16 4095\n" + grey.astype(">u2").tobytes(), 12),
    ):
        image, facts = read_image(content, None, bits)
        assert np.array_equal(image, np.dstack([LEVELS] * 3))
        assert not facts.traits & Trait.NARROW_RANGE
    assert np.array_equal(read_image(tiff(with_bits(14), _281=[16383] * 3))[0], COLOURS)


class Bright(StrongestChannel):
    def forward(self, pixels):
        self.images += len(pixels)
        return -20 * (pixels.mean((1, 2, 3))[:, None] - torch.tensor([0.1, 0.5, 0.9])).abs()


def sensor_set(bits, write=WRITERS["grey TIFF"], folder="own", each=2):
    for name, level in zip("abc", (0.1, 0.5, 0.9), strict=True):
        Path(folder, name).mkdir(parents=True)
        for number in range(each):
            values = np.full((16, 16, 3), level * 2**bits + number, np.uint16)
            Path(folder, name, f"{number}.tif").write_bytes(write(values))


@pytest.mark.parametrize("bits", [12, 14])
def test_files_that_use_few_of_their_bits_stop_the_run_until_their_depth_is_given(cli, bits):
    sensor_set(bits)
    with pytest.raises(BenchbenchError, match=r"a/0\.tif.*bit_depth=12"):
        run_own(model=(model := Bright()))
    assert model.images == 0
    found = {}
    for depth in (16, bits):
        benchmark = run_own(model=Bright(), bit_depth=depth, strict=True).benchmarks["custom"]
        found[benchmark.bit_depth] = round(benchmark.metrics["top1"].value)
        shutil.copytree("run", f"run{depth}")
    assert found == {16: 33, bits: 100}
    with pytest.raises(BenchbenchError, match="bit depth"):
        check("run", "run16")
    command = ["data", "corrupt", "own", "--out=made", "--corruptions=pixelate", "--severities=1"]
    assert cli(*command)[0] == 2
    assert cli(*command, f"--bit-depth={bits}")[0] == 0
    assert abs(np.asarray(Image.open("made/pixelate/1/b/0.tif.JPEG")).mean() - 127.5) < 2
    assert [cli("data", "verify", "custom=own", *flag)[0] for flag in ([], [f"--bit-depth={bits}"])] == [1, 0]


def test_a_set_that_uses_all_16_bits_needs_no_option():
    sensor_set(16)
    benchmark = run_own(model=Bright(), strict=True).benchmarks["custom"]
    assert (benchmark.metrics["top1"].value, benchmark.warnings) == (100, [])


def test_narrow_files_that_the_first_look_misses_stop_the_run_at_its_end():
    own_set(each=20)
    save("own/a/1.png", Image.fromarray(with_bits(12)[..., 0]))
    with pytest.raises(BenchbenchError, match=r"a/1\.png.*The rows are saved"):
        run_own()


@pytest.mark.usefixtures("without_recheck")
def test_rows_of_planes_that_were_misread_are_not_reused(monkeypatch):
    sensor_set(16, WRITERS["planes"])
    with monkeypatch.context() as earlier:
        earlier.setattr(deep_images, "_has_raw_planes", lambda _: False)
        assert run_own(model=Bright(), accept="chance").benchmarks["custom"].metrics["top1"].value < 100
    assert run_own(model=(first := Bright())).benchmarks["custom"].metrics["top1"].value == 100
    run_own(model=(second := Bright()))
    assert first.images - second.images == 6


@pytest.mark.parametrize("layers", ["3 pages", "4 bands", None])
def test_further_pages_or_bands_stop_the_run_and_thumbnails_do_not(layers):
    def write(values):
        if layers == "4 bands":
            return tiff(np.dstack([values, values[..., 0]]), _338=0)
        page = Image.fromarray((values[..., 0] >> 8).astype(np.uint8))
        others = [page, page] if layers else [page.resize((4, 4))]
        return encoded(page, "TIFF", save_all=True, append_images=others)

    sensor_set(16, write)
    if layers:
        with pytest.raises(BenchbenchError, match=rf"a/0\.tif has {layers}.*accept='pages'"):
            run_own(model=Bright())
    benchmark = run_own(model=Bright(), accept="pages").benchmarks["custom"]
    assert (benchmark.metrics["top1"].value, bool(benchmark.warnings)) == (100, bool(layers))


def test_verify_finds_no_problem_in_photographs_or_alpha(cli):
    own_set(each=1)
    save("own/a/deep.png", Image.fromarray(LEVELS.astype(np.uint16) * 257))
    save("own/a/8.png", tinted(0, 8), exif=with_orientation(6))
    save("own/c/clear.png", Image.new("RGBA", (8, 8)))
    code, out, errors = cli("data", "verify", "custom=own")
    assert (code, "custom: 6 images" in out) == (0, True)
    assert "without class names is assumed to have its outputs in the order a, b, c. Pass --classes" in errors


def deep_set(folder, *, with_deep):
    """As PGM files, whose bytes no library version can change."""
    for name, level in (("dark", 40), ("light", 200)):
        Path(folder, name).mkdir(parents=True)
        Path(folder, name, "8.pgm").write_bytes(b"P5 8 8 255\n" + bytes([level]) * 64)
        if with_deep:
            Path(folder, name, "16.pgm").write_bytes(b"P5 8 8 65535\n" + bytes([level + 1]) * 128)
    return {"custom": folder}


def evaluate_greys(data, out):
    settings = {"mean": (0, 0, 0), "std": (1, 1, 1), "input_size": 8}
    return evaluate(f"{STORED}/greys.py:build", data, out=out, **settings)


def test_stored_rows_of_clipped_images_are_neither_reused_nor_paired(capsys):
    stored = STORED / "format-1-clipped"
    assert load_result(stored).benchmarks["custom"].metrics["top1"].value == 75
    result = evaluate_greys(deep_set("own", with_deep=True), shutil.copytree(stored, "run"))
    assert result.benchmarks["custom"].metrics["top1"].value == 100
    assert "2 stored rows reused" in capsys.readouterr().err
    with pytest.raises(BenchbenchError, match=r"bytes of 2 files.*16-bit"):
        check(result, stored)


def test_a_stored_baseline_still_pairs_where_no_pixel_has_changed():
    result = evaluate_greys(deep_set("own", with_deep=False), "run")
    assert check(result, STORED / "format-1-greys", strict=True)


@pytest.mark.parametrize(
    ("size_of", "sign"),
    [
        (lambda number: (224, 224), "24 of its 24 images have a short side of 224 px"),
        (lambda number: (256, 260 + 4 * number), "short side of 256 px"),
        (lambda number: (400, 230 + 4 * number), "long side of 400 px"),
        (lambda number: (90 + number, 120 + 2 * number), "a short side of 101 px or less"),
        (lambda number: (500, 375), None),
        (lambda number: (230 + number, 300 + 2 * number), None),
    ],
)
def test_a_resized_copy_of_an_official_set_is_in_doubt_once_it_is_large(monkeypatch, size_of, sign):
    for number in range(24):
        save(f"val/{val_id(number, number + 1)}", showing(number, size_of(number)))
    warnings = read_colours({"imagenet": "val"}, ColourReader(), input_size=8).benchmarks["imagenet"].warnings
    assert sign in warnings[0] if sign else not warnings
    if sign:
        monkeypatch.setattr("benchbench._metrics.checks._MIN_IMAGES_TO_QUOTE", 24)
        with pytest.raises(BenchbenchError, match=f"{sign}.*accept='resized'"):
            read_colours({"imagenet": "val"}, ColourReader(), input_size=8)


def test_the_real_photographs_raise_no_doubt(real_data):
    result = read_colours({"imagenet": real_data / "imagenet-val"}, input_size=8)
    assert result.benchmarks["imagenet"].doubts is None


def test_a_few_identical_files_are_named_in_a_note(cli):
    own_set(each=20)
    shutil.copy("own/a/0.png", "own/a/0 (1).png")
    benchmark = run_own(strict=True).benchmarks["custom"]
    assert (benchmark.coverage, benchmark.warnings) == ("full", [])
    assert "byte-identical copies of each other, such as a/0 (1).png and a/0.png" in notes(benchmark)[0]
    assert "count 2 times: a/0 (1).png, a/0.png" in cli("data", "verify", "custom=own")[1]
