"""The files that lie among a set's images and are not scored, and those that a label file names in vain."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from itertools import accumulate
from pathlib import Path

from benchbench._benchmarks.base import Benchmark
from benchbench._core.text import printable
from benchbench._data.containers.base import SetPart, is_annotation, is_image, is_packed, joined, sample_key
from benchbench._data.layout import FolderLayout, ImageGroup
from benchbench._data.splits import select_split
from benchbench._results.schema import LeftOut, Reason

FEW_IMAGES = 16
"""Up to this many pictures beside an archive are illustrations, not a set."""

_ILLUSTRATION = re.compile(r"(preview|cover|folder|thumbnail|logo|banner|teaser)\.[a-z]+", re.IGNORECASE)
_OTHER_PICTURE = re.compile(
    r"\.(dcm|dicom|nii(\.gz)?|raw|dng|cr[23]|nef|arw|orf|raf|rw2|pef|exr|hdr|psd|dds|fits?|svs|jxr)$",
    re.IGNORECASE,
)
_WEIGHTS_OR_LABELS = re.compile(
    r"\.(pt|pt2|pth|ckpt|safetensors|onnx)$|(label|class).*\.(mat|np[yz]|pkl)$", re.IGNORECASE
)
_DOWNLOAD_SUFFIX = re.compile(r"\.(part|crdownload|incomplete)$")
_ABSENT = "Add the images, or remove their lines from the label file."


def left_out_records(files_by_reason: Mapping[str, Collection[str]]) -> list[LeftOut]:
    """Return a record for each reason that has files, in an order that every container gives alike."""
    return [LeftOut.of(files, str(reason)) for reason, files in sorted(files_by_reason.items()) if files]


def absent_files(names: set[str], label_file: str) -> list[LeftOut]:
    """Return a record of the files that a label file names and the set lacks, if there are any."""
    named_in = printable(Path(label_file).name)
    return [files.model_copy(update={"named_in": named_in}) for files in left_out_records({_ABSENT: names})]


def left_out_files(
    benchmark: Benchmark,
    layout: FolderLayout,
    parts: list[SetPart],
    scored: list[ImageGroup],
    unscored_images: Mapping[Reason, list[str]],
    own_inputs: Collection[str],
) -> list[LeftOut]:
    """Return a record of the unscored images, and of the other files that may be or hold the set's images.

    `own_inputs` are the names of the files that options name, such as the class list.
    """
    roots, image_folders = {group.parsed.root for group in scored}, {group.folder for group in scored}

    @cache
    def is_in_class(folder: str) -> bool:
        parsed = layout.parse(folder)
        if parsed.class_name and parsed.root in roots and layout.condition(parsed):
            return True
        above = accumulate(folder.split("/"), joined)
        return any(path in image_folders and layout.parse(path).class_name for path in above)

    def may_hold_images(folder: str, name: str, reason: Reason) -> bool:
        if folder in image_folders:
            return not _WEIGHTS_OR_LABELS.search(name)
        name = _DOWNLOAD_SUFFIX.sub("", name)
        if reason is Reason.BROKEN_LINK or is_packed(name):
            # An archive or a link stands for a folder, so its own name may say that it is another split.
            folder = joined(folder, name)
        elif not (is_image(name) or _OTHER_PICTURE.search(name)):
            return False
        return folder in select_split(benchmark, {folder, *roots}, folder)

    files: dict[str, list[str]] = defaultdict(list)
    for reason, paths in unscored_images.items():
        files[reason] = [path for path in paths if not _ILLUSTRATION.fullmatch(path.rpartition("/")[2])]
    others = [
        (folder, name, reason)
        for part in parts
        for folder, name, reason in _other_files(part, own_inputs)
        if is_in_class(folder) or may_hold_images(folder, name, reason)
    ]
    # 1.npy or 1.cr2 beside 1.jpg is about that image, or another form of it.
    scored_samples = (sample_key(group.folder, name) for group in scored for name in group.names)
    samples = {sample_key(folder, name) for folder, name, _ in others}
    companions = samples.intersection(scored_samples) if samples else samples
    for folder, name, reason in others:
        if not (reason is Reason.NO_IMAGE_FORMAT and "." in name and sample_key(folder, name) in companions):
            files[reason].append(joined(folder, name))
    return left_out_records(files)


def _other_files(part: SetPart, own_inputs: Collection[str]) -> Iterator[tuple[str, str, Reason]]:
    """Yield the folder, name and reason of each file that is neither an image nor an annotation."""
    if (container := part.container).is_table:
        return
    for folder, name in container.special:
        if not is_annotation(name):
            yield joined(part.prefix, folder), name, Reason.SPECIAL
    for key, name in container.other_files.items():
        folder = container.folders[key]
        if is_annotation(name) or name in own_inputs or joined(folder, name) in part.archives:
            continue
        if container.is_broken_link(key):
            reason = Reason.BROKEN_LINK
        elif is_packed(name):
            reason = Reason.NESTED
        else:
            reason = Reason.UNFINISHED if _DOWNLOAD_SUFFIX.search(name) else Reason.NO_IMAGE_FORMAT
        yield joined(part.prefix, folder), name, reason
