"""Reading masks onto their image's grid, and writing them."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data_prep.annotations.class_tables import find_class_table
from data_prep.annotations.classes import LabelClass, find_free_value, number_classes, renumber_labels
from data_prep.annotations.mask import Mask, Structures, build_occlusion_error
from data_prep.annotations.mask_images import DATASET_PALETTE, DISPLAYED_MARKER, read_mask_image
from data_prep.annotations.orientation import reorient_mask
from data_prep.errors import InputError
from data_prep.io.photos import write_png
from data_prep.io.volumes import Volume, read_layers, write_volume
from data_prep.scan import Scan
from data_prep.utils.filenames import format_list, is_volume
from data_prep.utils.sampling import find_values
from data_prep.utils.storage import OUTPUT_MARKER

if TYPE_CHECKING:
    from data_prep.dicom.series import Series


# The maximum distance between corresponding voxels of a label and its image, in voxels. Headers round their geometry.
_GRID_TOLERANCE = 0.1


def read_mask_file(path: Path, like: Scan, *, structures: Structures | None = None) -> Mask:
    """Read the mask in ``path`` onto the grid of ``like``.

    With ``structures``, only the classes of these names are kept, as the values 1, 2, ... A later structure
    overwrites an earlier one, and a structure that the file does not declare is an error.
    """
    return _merge_layers(_read_aligned_layers(path, like), path, structures)


def read_mask_with_grid(path: Path, *, structures: Structures | None = None) -> tuple[Mask, Scan]:
    """Read a mask on its own grid, with a Scan of its raw array. The modality of a volume defaults to CT."""
    path = Path(path)
    if not is_volume(path):
        mask = _merge_layers([_read_2d_mask(path)], path, structures)
        return mask, Scan(array=mask.array, affine=np.eye(4), modality="photo")
    volumes = read_layers(path)
    arrays = [_cast_to_labels(volume.array, path) for volume in volumes]
    mask = _merge_layers(_build_named_layers(volumes, arrays, path), path, structures)
    return mask, volumes[0].to_scan(mask.array, volumes[0].modality or "ct")


def read_mask_scan(path: Path) -> Scan:
    """Read a mask on its own grid, as the array of a Scan. 0/255 and one colour become 0/1."""
    mask, grid = read_mask_with_grid(path)
    return replace(grid, array=mask.to_labels())


def read_structure_files(files: Mapping[str, Sequence[Path]], like: Scan) -> Mask:
    """Merge binary mask files into the labels 1, 2, ... in the order of ``files``. The last takes precedence."""
    notes: list[str] = []

    def read_region(name: str, paths: Sequence[Path]) -> np.ndarray:
        if not paths:
            raise InputError(f"There is no mask file for {name}. Add one, which is empty if the structure is absent.")
        region = np.zeros(like.shape, bool, order="F")
        for path in paths:
            mask = read_mask_file(path, like)
            if len(mask.values) > 1:
                raise InputError(f"{path} has the values {mask.values}, but the file of one structure must be binary.")
            region |= mask.array != 0
            notes.extend(mask.notes)
        return region

    regions = ((name, read_region(name, paths)) for name, paths in files.items())
    source = next((path.parent for paths in files.values() for path in paths), Path())
    return replace(_merge_regions(regions, source, allow_overlap=True), notes=tuple(dict.fromkeys(notes)))


def read_slice_masks(
    slices: Sequence[Path],
    masks: Sequence[Path | None],
    series: Series | None,
    like: Scan,
    *,
    structures: Structures | None = None,
) -> Mask:
    """Stack one 2D mask per slice. The masks of a DICOM series are resampled like its slices."""
    stack = np.zeros((series.source_shape if series else like.shape)[::-1], np.uint8)
    slice_classes: dict[int, tuple[LabelClass, ...]] = {}
    has_blank_mask = False
    for index, path in enumerate(masks):
        if path:
            slice_mask = _read_2d_mask(path)
            _check_size(path, slice_mask.array.shape, stack.shape[1:])
            has_blank_mask |= not slice_mask.values
            slice_mask = _merge_layers([slice_mask], path, structures)
            stack[index], slice_classes[index] = slice_mask.array, slice_mask.classes
    numbering = number_classes(slice_classes.values())
    values = numbering.values
    if len(values) == 1 and all(label_class.value == 255 for label_class in numbering.labels):
        values = {1: 255}  # Other scans of the data set may have further grey levels.
    for index, classes in slice_classes.items():
        table = {value: values[label] for value, label in numbering.get_table(classes).items()}
        stack[index] = renumber_labels(stack[index], table)
    notes: tuple[str, ...] = ()
    if missing := [path for path, mask in zip(slices, masks, strict=True) if mask is None]:
        # An export that includes blank masks has one for every slice, so a gap indicates a missing file.
        if has_blank_mask:
            raise InputError(f"{missing[0]} has no mask, although other slices have blank masks. Add its mask.")
        notes = ("Only slices with a label have masks; the others were taken as background.",)
    identities = {values[label]: replace(entry, value=values[label]) for label, entry in numbering.classes.items()}
    mask = Mask(stack.T if series is None else series.to_grid(stack.T), notes, color_classes=identities)
    if lost := [str(identities[value]) for value in find_values(stack) if value not in mask.values]:
        raise InputError(f"{format_list(lost)} of {slices[0].parent} is lost in resampling. Export uniform slices.")
    return mask


def _read_aligned_layers(path: Path, like: Scan) -> list[Mask]:
    if is_volume(path):
        if like.spatial_dims == 2:
            raise InputError(f"{path} is a volume, but its image is a photo. Use a 2D mask format, such as PNG.")
        volumes = read_layers(path)
        arrays = [
            _align_label(replace(volume, array=_cast_to_labels(volume.array, path)), like, path) for volume in volumes
        ]
        return _build_named_layers(volumes, arrays, path)
    if like.spatial_dims == 3:
        raise InputError(f"{path} is 2D, but its image is a volume. Use a volume, or one mask per slice.")
    mask = _read_2d_mask(path, like)
    _check_size(path, mask.array.shape, like.shape)
    return [mask]


def _read_2d_mask(path: Path, photo: Scan | None = None) -> Mask:
    table = find_class_table(path)
    image = read_mask_image(path, table)
    array = _cast_to_labels(image.array, path)
    notes: tuple[str, ...] = ()
    if photo and photo.exif_orientation != 1 and not image.is_oriented:
        is_in_output_directory = any((directory / OUTPUT_MARKER).exists() for directory in path.absolute().parents[:2])
        array, notes = (array, ()) if is_in_output_directory else reorient_mask(array, photo, path)
    mask = _assign_binary_name(Mask(array, notes, table.names, image.classes), image.array)
    # White may be one of a colour table's colours.
    for value, color in table.colors.items():
        if len(set(color)) == 1 and color[0] in mask.values and color[0] not in table.names:
            mask = replace(mask, names={**mask.names, color[0]: table.names[value]})
    return mask


def _assign_binary_name(mask: Mask, original: np.ndarray) -> Mask:
    """Name a mask's only value, 255, after a table's only class, or after the original value above 255."""
    if mask.values != [255] or 255 in mask.names:
        return mask
    if len(mask.names) == 1:
        return replace(mask, names={255: next(iter(mask.names.values()))})
    value = round(float(original.max()))
    is_white = value & (value + 1) == 0  # All bits are set.
    return mask if is_white else replace(mask, names={**mask.names, 255: f"value_{value}"})


def _build_named_layers(volumes: Sequence[Volume], arrays: Sequence[np.ndarray], path: Path) -> list[Mask]:
    """Name the values by 3D Slicer's segment fields, or else by the class table."""
    header = volumes[0].metadata
    if not volumes[0].is_cropped:
        names = find_class_table(path).names
        return [_assign_binary_name(Mask(arrays[0], names=names), volumes[0].array)]
    segments = sorted(int(match[1]) for key in header if (match := re.fullmatch(r"Segment(\d+)_ID", key)))
    layer_names: list[dict[int, str]] = [{} for _ in arrays]
    for index in segments:
        # Before Slicer 4.11, each segment had a binary layer of its own and neither of these fields.
        layer, value = (header.get(f"Segment{index}_{key}") for key in ("Layer", "LabelValue"))
        layer = layer or str(index if len(arrays) > 1 else 0)
        if not (layer.isdigit() and int(layer) < len(arrays) and (value or "1").isdigit()):
            raise InputError(f"{path} has an invalid layer or value in Segment{index}. Save it again.")
        default_value = int(arrays[int(layer)].max()) or 1 if len(arrays) == len(segments) else index + 1
        name = header.get(f"Segment{index}_Name", "").strip() or header[f"Segment{index}_ID"]
        layer_names[int(layer)][int(value or default_value)] = name
    return [Mask(array, names=names) for array, names in zip(arrays, layer_names, strict=True)]


def _merge_layers(layers: Sequence[Mask], path: Path, structures: Structures | None) -> Mask:
    present = [(layer, label_class) for layer in layers for label_class in layer.classes]
    declared = list(dict.fromkeys(name for layer in layers for name in layer.names.values()))
    if any((label_class.name or "").strip("_").casefold() == "ignore" for _, label_class in present):
        raise InputError(
            f"{path} has the class 'ignore', which marks unannotated voxels. Partial annotation is not supported. "
            "Assign these voxels to a class or to the background."
        )
    if len(layers) == 1 and not structures:
        return layers[0]
    if structures and not declared:
        raise InputError(
            f"--structure cannot select from {path}, whose classes have no names. "
            "Name them in a classes.txt or labelmap.txt in its directory, or omit --structure."
        )
    if unnamed := [str(label_class) for _, label_class in present if not label_class.name]:
        raise InputError(
            f"{path} has {format_list(unnamed)}, which none of its classes ({format_list(declared)}) names. Name it."
        )

    def select_region(name: str, aliases: Sequence[str]) -> np.ndarray:
        spellings = {spelling.casefold() for spelling in (name, *aliases)}
        if spellings.isdisjoint(map(str.casefold, declared)):
            raise InputError(
                f"{path} has no structure {name}. Its structures are: {format_list(declared, 40)}. "
                f"Add an empty one if it is absent, or pass --structure {name}=ALIAS."
            )
        region = np.zeros_like(layers[0].array, bool)
        for layer, label_class in present:
            if (label_class.name or "").casefold() in spellings:
                region |= layer.array == label_class.value
        return region

    selection = structures or dict.fromkeys({name.casefold(): name for name in declared}.values(), ())
    regions = ((name, select_region(name, aliases)) for name, aliases in selection.items())
    return replace(_merge_regions(regions, path, allow_overlap=bool(structures)), notes=layers[0].notes)


def _merge_regions(regions: Iterable[tuple[str, np.ndarray]], source: Path, *, allow_overlap: bool) -> Mask:
    array, written_values = np.zeros(0, np.uint8), []
    names: dict[int, str] = {}
    for name, region in regions:
        array = array if names else np.zeros_like(region, np.uint8)
        value = find_free_value(1, names)
        names[value] = name
        if not allow_overlap and (covered := array[region].max(initial=0)):
            raise InputError(
                f"{name} and {names[int(covered)]} overlap in {source}. "
                "Select with --structure; later ones overwrite earlier ones."
            )
        np.copyto(array, value, where=region)
        written_values += [value] if region.any() else []
    mask = Mask(array, names=names)
    if occluded := [names[value] for value in written_values if value not in mask.values]:
        raise build_occlusion_error(f"{format_list(occluded)} of {source}")
    return mask


def _check_size(path: Path, actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if actual != expected:
        raise InputError(
            f"{path} is {actual[1]}x{actual[0]} pixels, but its image is {expected[1]}x{expected[0]} as displayed. "
            "Export the mask at the image's size."
        )


def _cast_to_labels(array: np.ndarray, path: Path) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    low, high = array.min(), array.max()
    if low == 0 and high > 255 and np.count_nonzero(array == high) == np.count_nonzero(array):
        return (array != 0) * np.uint8(255)
    if not (low > -0.01 and high < 255.5):
        raise InputError(
            f"{path} has values from {low:g} to {high:g}, but a mask needs labels from 0 to 255. "
            "Check that image and label are not swapped."
        )
    if array.dtype.kind != "f":
        return array.astype(np.uint8)
    labels = np.empty_like(array, np.uint8)
    # A writer that scales labels to 8 bits moves each by up to half a step, and always by the same amount.
    tolerance, inexact_values = min(max(0.01, 1.01 * high / 510), 0.4), set()
    for source, target in zip(array.T, labels.T, strict=True):
        target[...] = np.rint(source)
        errors = np.abs(source - target)
        if errors.max() > 0.01:
            inexact_values.update(np.unique(source[errors > 0.01]).tolist())
        if errors.max() > tolerance or len(set(map(round, inexact_values)) - {0}) < len(inexact_values):
            raise InputError(
                f"{path} contains fractions, not integer labels. "
                "Threshold it, or resample the original with nearest-neighbour interpolation."
            )
    if high > 0 and not labels.any():
        raise InputError(f"{path} contains only fractions up to {high:g}, which all round to 0. Threshold it.")
    return labels


def _align_label(label: Volume, like: Scan, path: Path) -> np.ndarray:
    """Transpose and flip a label into its image's axis order. Nothing is ever interpolated."""
    is_segmentation = label.is_cropped or path.name.lower().endswith(".seg.nrrd")
    if is_segmentation and label.array.size == 1 and not label.array.any():  # How 3D Slicer saves an empty one.
        return np.zeros(like.shape, np.uint8, order="F")
    affines = [affine for affine in (label.affine, label.alternative_affine) if affine is not None]
    image_affines = [affine for affine in (like.affine, like.alternative_affine) if affine is not None]
    pairs = list(itertools.product(affines, image_affines))
    # If each file has two transforms, equal qforms are inconclusive: registration tools update only the sform.
    for affine, image_affine in pairs[:3]:
        if (array := _transform_indices(label, np.linalg.solve(image_affine, affine)[:3], like.shape)) is not None:
            return array
    if sorted(label.array.shape) != sorted(like.shape):
        actual, expected = ("x".join(map(str, shape)) for shape in (label.array.shape, like.shape))
        cause = f"has the size {actual}, but its image has {expected}"
    else:
        cause = "lies elsewhere than its image: their origin, spacing or orientation differ"
    raise InputError(f"{path} {cause}. Check that the two belong together, and export the label on the image's grid.")


def _transform_indices(label: Volume, to_image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the label on a grid of ``shape``, or None if ``to_image`` does not map its voxels onto that grid."""
    rounded = np.rint(to_image).astype(int)
    corners = np.array([(*corner, 1) for corner in itertools.product(*((0, n - 1) for n in label.array.shape))]).T
    rotation, mapped = rounded[:, :3], rounded @ corners
    start, stop = mapped.min(axis=1), mapped.max(axis=1) + 1
    if (rotation @ rotation.T == np.eye(3)).all() and np.abs(to_image @ corners - mapped).max() <= _GRID_TOLERANCE:
        flips = tuple(slice(None, None, int(sign)) for sign in rotation.sum(axis=1))
        array = label.array.transpose(np.abs(rotation).argmax(axis=1))[flips]
        if not start.any() and array.shape == shape:
            return array if array.flags.forc else np.asfortranarray(array)
        if label.is_cropped and (start >= 0).all() and (stop <= shape).all():
            return np.pad(array, list(zip(start, shape - stop, strict=True)))
    return None


def write_mask(stem: Path, mask: np.ndarray, like: Scan, *, numbered: bool = False) -> Path:
    """Write ``mask`` to ``stem`` plus ``.nii.gz`` or ``.png``, on the grid of ``like``.

    A 2D 0/1 mask is written as 0/255. With ``numbered``, a 2D mask keeps its values and is written with a palette.
    """
    if mask.shape != like.shape:
        raise ValueError(f"Expected a mask of shape {like.shape}, got {mask.shape}.")
    mask = mask.astype(np.uint8, copy=False)
    path = stem.with_name(stem.name + get_suffix(like.modality))
    text = DISPLAYED_MARKER if like.exif_orientation != 1 else None
    if like.spatial_dims == 3:
        write_volume(path, mask, like)
    elif numbered:
        write_png(path, mask, synthetic=like.synthetic, palette=bytes(itertools.chain(*DATASET_PALETTE)), text=text)
    else:
        write_png(path, mask * np.uint8(255) if mask.max() == 1 else mask, synthetic=like.synthetic, text=text)
    return path


def get_suffix(modality: str) -> str:
    return ".png" if modality == "photo" else ".nii.gz"
