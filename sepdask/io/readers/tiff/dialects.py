"""Find the images in a TIFF, by whichever dialect declares them."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile

from sepdask.errors import InputError, UnreadableError
from sepdask.io.readers.tiff import microscopes
from sepdask.io.readers.tiff.imagej import imagej_calibration, imagej_stack
from sepdask.io.readers.tiff.pages import Page, PageFile
from sepdask.io.readers.tiff.stack import Calibration, Stack, empty_table, stack_of, surplus_pages

CUT_SHORT = "it is cut short"


def stacks_in(file: PageFile) -> list[Stack]:
    """Return the images of a file that has no OME-XML."""
    tiff = file.tiff
    if microscopes.is_ndtiff(file) or tiff.is_mmstack:  # an index lists their planes
        return _micro_manager_stacks(file)
    if tiff.is_shaped:
        calibration = imagej_calibration(file)
        stacks = [replace(stack, calibration=calibration) for stack in _shaped_stacks(file)]
    elif tiff.is_lsm:
        stacks = _library_stacks(file, microscopes.lsm_calibration(file))
    elif tiff.is_imagej:
        stacks = [imagej_stack(file)]
    elif file.first.is_scanimage:
        stacks = [microscopes.scanimage_stack(file)]
    elif file.first.flags & {
        "fluoview",
        "stk",
        "sis",
        "svs",
        "scn",
        "qpi",
        "ndpi",
        "bif",
        "philips",
    }:
        stacks = _library_stacks(file, Calibration())
    else:
        stacks = _plain_stacks(file)
    return [replace(s, damage=CUT_SHORT) for s in stacks] if file.is_cut_short() else stacks


def page_stack(file: PageFile) -> Stack:
    """Return the whole pages that are like the first, in order, whatever the file declares."""
    pages = file.planes()
    count = pages.index(None) if None in pages else len(pages)
    encoding = pages[0].encoding if pages[0] else file.encoding
    alike = [page for page in pages[:count] if page and page.encoding.is_like(encoding)]
    return stack_of(alike or [None], [("I", len(alike) or 1)], encoding)


def _plain_stacks(file: PageFile) -> list[Stack]:
    pages = file.planes()
    first = next(filter(None, pages), None)
    encoding = first.encoding if first else file.encoding
    if all(page.encoding.is_like(encoding) for page in pages if page):
        return [stack_of(pages, [("I", len(pages))], encoding)]
    file.tiff.is_uniform = False  # tifffile looks at only some pages to decide that
    return _library_stacks(file, Calibration())


def _shaped_stacks(file: PageFile) -> list[Stack]:
    """Return the arrays that tifffile wrote, each of which declares its shape."""
    description = file.first.shaped_description or ""
    declared = json.loads(description) if description.startswith("{") else {}
    shape, encoding = tuple(declared.get("shape", ())), file.encoding
    try:
        series = file.tiff.series
        is_sound = series[0].kind == "shaped" and shape in ((), series[0].shape)
    except (ValueError, IndexError, RuntimeError):
        is_sound = False
    if is_sound:
        stacks = _library_stacks(file, Calibration())
        kinds = {
            (stack.shape, stack.first.encoding.dtype) for stack in stacks if stack.present.all()
        }
        if len(stacks) > 1 and len(kinds) == 1 and all(s.table.size == 1 for s in stacks):
            table = np.stack([stack.table for stack in stacks])  # written a plane at a time
            return [Stack(table, stacks[0].page_shape, "I" + stacks[0].axes)]
        return stacks
    outer = shape[: -len(encoding.shape)]
    if shape[len(outer) :] != encoding.shape:  # the description was copied from another image
        return _plain_stacks(file)
    letters = declared.get("axes", "Q" * len(shape))[: len(outer)]
    pages = file.stack_pages(math.prod(outer))
    if len(pages) <= math.prod(outer):
        return [stack_of(pages, list(zip(letters, outer, strict=True)), encoding)]
    if len(outer) > 1 or "C" in letters:
        raise surplus_pages(file.path, len(pages), math.prod(outer))
    return [stack_of(pages, [(letters or "I", len(pages))], encoding)]


def _micro_manager_stacks(file: PageFile) -> list[Stack]:
    path = file.path
    if microscopes.is_ndtiff(file):
        index = path.parents[0] / microscopes.NDTIFF_INDEX
        if not isinstance(index, Path) or not index.exists():
            raise UnreadableError(
                f"{path} is an NDTiff, whose axes are in {index.name}. Keep both in one folder on "
                f"a disk, or read the pages as a plain stack with {path}/pages."
            )
    (stack,) = _library_stacks(file, microscopes.micro_manager_calibration(file))
    stack = replace(stack, axes=stack.axes.replace("Q", "V"))  # an axis that the user has named
    if file.tiff.is_ndtiff:
        return [stack]
    # tifffile shortens an acquisition that stopped early without saying so.
    table, axes = stack.table, stack.axes
    for letter, planned in microscopes.planned_sizes(file).items():
        if letter not in axes and planned > 1:
            table, axes = table[None], letter + axes
        if letter in axes and table.shape[axis := axes.index(letter)] < planned:
            longer = empty_table([planned if i == axis else n for i, n in enumerate(table.shape)])
            longer[tuple(map(slice, table.shape))] = table
            table = longer
    damage = CUT_SHORT if file.has_lost_metadata() else None
    return [replace(stack, table=table, axes=axes, damage=damage)]


def _library_stacks(file: PageFile, calibration: Calibration) -> list[Stack]:
    """Return the series that tifffile finds, less thumbnails."""
    found = [series for series in file.tiff.series if not series.keyframe.is_reduced]
    stacks = []
    for series in found or file.tiff.series:
        shape, size = tuple(series.shape), series.keyframe.size
        outer = [n for n in range(len(shape) + 1) if math.prod(shape[n:]) == size]
        if not outer:
            raise InputError(f"{file.path} declares the shape {shape}, which its pages do not fit.")
        # Axes of length 1 count as outer ones, but for y and x.
        count = max(outer[0], min(outer[-1], len(shape) - 2))
        table = empty_table(shape[:count])
        pages = list(_pages_of(series, file, table.size))
        if len(pages) > table.size:
            raise surplus_pages(file.path, len(pages), table.size)
        table.reshape(-1)[: len(pages)] = pages
        stacks.append(Stack(table, shape[count:], series.axes, calibration))
    return stacks


def _pages_of(series: tifffile.TiffPageSeries, file: PageFile, count: int) -> Iterator[Page | None]:
    is_one_run = series.kind in ("shaped", "stk") and series.dataoffset is not None
    if is_one_run and series.keyframe is file.first and len(file.tiff.pages) <= count:
        yield from file.stack_pages(count)
    elif is_one_run:
        first, end = file.locate(series.keyframe), file.tiff.filehandle.size
        for shift in range(0, series.nbytes, series.keyframe.nbytes):
            is_whole = first and first.start + shift + first.encoding.nbytes <= end
            yield replace(first, shift=shift) if first and is_whole else None
    else:
        for number in range(len(series)):
            try:
                page = series[number]
            except (IndexError, RuntimeError, ValueError):  # the chain of pages ends early
                return
            if page is None or page.parent is file.tiff:
                yield None if page is None else file.locate(page)
            else:
                yield file.locate(page, Path(page.parent.filehandle.path))
