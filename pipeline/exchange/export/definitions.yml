# The text that makes a description self-contained. scripts/ implements the same procedure.
conventions:
  - >-
    Arrays have the axes channel, z, y, x, where x varies fastest in the scan's file, as in SimpleITK's
    GetArrayFromImage. MONAI and nibabel use x, y, z instead. Every list of three values is in z, y, x
    order, and the axes 0, 1 and 2 are z, y and x. Values are float32.
  - >-
    A grid is a shape and an affine from indices to the world coordinates of voxel centers, as ITK reads
    it. Spacings are in millimeters. Every step preserves world coordinates.
  - >-
    An orientation code names the directions toward which x, y and z increase, in this order: left or
    right, posterior or anterior, superior or inferior. ITK's identity direction is LPS, and nibabel's
    identity affine is RAS. An oblique grid has the nearest code. To reorient is to permute and reverse
    axes, without interpolation.
  - >-
    The background of an image is the minimum of each of its channels, that of a label map is 0, and that
    of a one-hot volume is 1 in channel 0 and 0 in the others.
  - >-
    To sample a volume on a grid, map each voxel center of the grid to a fractional index p of the volume.
    If all of them are within 0.02 of distinct adjacent integers, the grids coincide, and voxels are copied.
    Otherwise, clamp p to the volume, and interpolate an image trilinearly, and take the voxel
    floor(p + 0.500001) of any other volume. A position more than 0.5 outside the outermost voxel centers
    has the background.
  - Unless stated otherwise, round() rounds a half to the even integer.
procedure:
  - >-
    1. Read one scan for each of `inputs`, with its `channels`, and in its `unit` if it has one.
  - >-
    2. Orient each scan. Its acquisition axis is its first axis of length 1. Without one, and if `slice_axis`
    is not null, it is the axis whose spacing is over 3 times that of both others. Let s be `slice_axis`, or 0
    if that is null. Reorient the scan to the first of its `orientations` that moves the acquisition axis to
    s. If there is none, reorient it to the first of `orientations`, unless that list is empty, or axis s has
    the length 1 and `reorients_slices` is false.
  - >-
    3. For each of `members`, do 4 to 8.
  - >-
    4. Compute each volume of its `preprocessing`, in order. Start from the oriented `input`. If that has the
    same voxel centers as the first oriented input in another axis order, sample it on that grid. Then apply
    the `steps`; `definitions` explains each `operation`. Concatenate the channels of
    `network.input_volumes`, which must have one grid: the network grid.
  - >-
    5. On each axis that is longer than 1 and whose `spacing_range` is not null, the spacing of the network
    grid must be from the first value / 1.25 to the second value * 1.25. Resample other scans into the range
    first. A single slice is exempt if all its spacings, or all values of the range, are 1.
  - >-
    6. Place windows by `windows.placement`. The patch is `network.patch_size`, where 0 is the extent of the
    network grid. The windows are all combinations of one start on each axis. On an axis where a window is
    at least as long as the extent, its only start is -floor((length - extent) / 2). If `body_threshold` is
    not null or `has_first_pass` is true, only some windows run; see `skipping`.
  - >-
    7. Read each window, with `network.context_slices` additional slices before and after it along z, and
    merge those into the channel axis, so that the slices of one channel are adjacent. Outside the grid, an
    image has `network.pad_value`, or its background if that is null; other volumes have their background.
    If `network.pad_mode` is not constant, instead pad the window with that mode of numpy.pad.
    Drop `network.removed_axes`, add a batch axis, and run the member's `file`. For each subset of
    `mirror_axes`, including the empty one, reverse those axes of the window and of its output, and average
    these outputs.
  - >-
    8. Blend the outputs by their weighted mean. The weight of a voxel is the product of `windows.weights`
    on the three axes, and at least `windows.min_weight`. Multiply each channel by `output_scale`, and add
    `output_offset`. If `output.is_activated_after_blending` is true, apply `output.activation`. Voxels that
    `skipping` excludes have `output.fill_values`. If a `zoom` step or MONAI's Spacing resized the first of
    `network.input_volumes`, invert it. Then interpolate trilinearly on the grid of the first scan
    as it was read, with p clamped. A position has `output.fill_values` if it is more than 1 outside the
    outermost voxel centers, or outside them at all if the grids coincide.
  - >-
    9. To convert outputs to class logits: if `output.activation` is softmax or sigmoid, it has been
    applied, so take the logarithm or the logit. Subtract the logit of `output.threshold`. Then multiply the channels by `output.class_matrix`
    (classes x channels), unless it is null.
  - >-
    10. If `output.average` is outputs, average the members' results. For the `output.type` image, that is the
    prediction. For labels, take the first class with the largest logit. If `output.average` is
    probabilities, average the softmax of each member's logits, and take the first class with the largest
    mean. The label of class i is `output.classes[i].value`. If `output.region_order` is not null, instead
    start from 0, and for each [channel, label] in order, write the label where that channel's logit is
    positive. `output.regions` only names unions of labels.
  - >-
    11. Apply each list of `component_filters` in order. Evaluate all filters of one list on the same label
    map, then set the voxels that any of them removes to 0. A filter finds the 26-connected components of the
    union of its `labels`. It removes those below `min_size` * (1 - 1e-5) cubic millimeters. If `min_size` is
    null, it removes all but the largest. Of several largest, it retains all if `keeps_ties` is true, and
    otherwise the first in z, y, x order.
definitions:
  reorient: Reorient the volume to `orientation`.
  reorder: Make axis `axes[i]` the axis i. Then reverse `flipped_axes`.
  crop: >-
    In each oriented scan of `inputs`, find the bounding box of the voxels at which some channel is non-zero,
    if `is_nonzero` is true, or else above `threshold`. A null `threshold` is the minimum of an image, and 0
    for a label map. Crop to the smallest box that has each voxel that intersects one of these boxes by more
    than 0.02 of its size, extended by `margin` voxels on both sides and limited to the volume. Without any
    foreground, do nothing.
  pad: >-
    Add `before` and `after` voxels. Then extend each axis to `min_shape`, and to a multiple of `multiple_of`,
    with floor(half) of these additional voxels before it. A single number applies to all axes, except to a z
    of length 1. An image is padded with `value`; if that is null, and for other volumes, use the background.
  resample: >-
    On each axis, let scale = `spacing` / current spacing, or 1 if `spacing` is 0 or the length n is 1. The
    new length is m = max(1, floor(n / scale + 0.5001)). Sample the volume on the grid whose index i is at
    p = (n - 1) / 2 + scale * (i - (m - 1) / 2).
  resize: >-
    On each axis of length n, the new length m is `shape`, or n if that is 0. Sample the volume on the grid
    whose index i is at p = (i + 0.5) * n / m - 0.5.
  resample_like: >-
    Sample the volume on the grid of the preprocessed `volume`, or on the grid at which the preprocessing of
    `input` starts.
  zoom: >-
    The new spacing is `spacing`, or the current one where that is 0. On each axis of length n, the new
    length is m = max(1, round(current spacing / new spacing * n)), and index i is at
    p = (i + 0.5) * (n / m) - 0.5. If no length changes, do nothing. Take the first of the current and the new
    spacing whose maximum / minimum exceeds `anisotropy_threshold`, unless that is null: if one axis alone has
    that maximum, it is thick. Resample the other axes by `interpolation`, and then the thick axis by
    `thick_axis_interpolation`. The edge values extend outward. nearest is floor(p + 0.5), and nearest-exact is
    the same with n / m and p rounded to float32. cubic is scipy.ndimage.zoom(order=3, mode='nearest',
    grid_mode=True), clipped to the range of the same channel, and of the same slice if an axis is thick. A
    label map uses nearest instead of linear and cubic. To invert the step, resample to the previous grid in
    the same way, with linear as `interpolation`, and with the new spacing examined first.
  monai: >-
    Call the class `name` of monai.transforms, constructed with `arguments`, on the full volume as a float32
    MetaTensor. That has the axes channel, x, y, z, without a z of length 1, and an affine to RAS, so lists in
    `arguments` are in x, y, z order. The result's affine gives the new grid. `monai_version` is the version of
    the export. To invert a Spacing whose two grids are parallel and do not coincide, map each voxel center of
    its input to a fractional index of its output, clamp it to that grid, and map it to an index p of the network
    grid. Interpolate trilinearly with p clamped. A position more than 0.9998 outside the outermost voxel centers
    has `output.fill_values`. If the grids are not parallel, only use that margin instead of 1 in 8.
  clip: >-
    Limit each channel to the range from `min` to `max`. A bound is a number, one number per channel, or a
    `percentile` of the channel with linear interpolation, over the voxels inside `mask` if that is not null.
    Move both bounds outward by `margin` times their distance. A percentile `max` is at least `min`.
  standardize: >-
    Compute (value - `mean`) / `std` for each channel. A null parameter is measured in that channel, over the
    voxels inside `mask` if that is not null. The variance is divided by the voxel count, and a `std` of 0
    becomes 1.
  normalize: >-
    Map each channel linearly from [`source_min`, `source_max`] to [`min`, `max`], without clipping. A null
    bound is the channel's minimum or maximum, over the voxels inside `mask` if that is not null. If the
    bounds are equal, compute value - `source_min` + `min`.
  mask: >-
    Set the voxels outside `mask` to `value`. If that is null, and for volumes other than images, use the
    background.
  mask_object: >-
    A voxel is inside a `mask` if some channel of some oriented scan of its `inputs`, sampled as a label map,
    has none of `outside_values`. If `fills_holes` is true, compute this on the grid of the first of `inputs`,
    add the 6-connected regions that do not touch the border of that grid, and sample the result.
  map_labels: >-
    Replace the first label of each of `pairs` by the second, simultaneously. Other labels are unchanged if
    `retains_others` is true, and otherwise become 0.
  one_hot: Create `class_count` channels, of which channel i is 1 where the label is i, and 0 elsewhere.
  fixed_stride: >-
    A window has the size of the patch. The starts are the multiples of floor(max(1, length * (1 - `overlap`)))
    that are below extent - length, and extent - length itself.
  even: >-
    A window has the size of the patch. There are 1 + ceil((extent - length) / max(1, length * (1 - `overlap`)))
    starts, which are evenly spaced from 0 to extent - length, and rounded.
  fewest_voxels: >-
    On each axis, let o = round(patch length * `overlap`). A window's length is the patch length plus a
    non-negative multiple of `size_increments`, and it needs max(1, ceil((extent - o) / (length - o))) starts.
    Among the shapes of at most `max_voxels` voxels and the patch itself, select the one whose windows have
    the fewest voxels in total, and in a tie the shortest along z, then y, then x. The starts are evenly
    spaced from 0 to extent - length, and rounded.
  constant: Each index has the weight 1.
  gaussian: Index i has the weight exp(-32 * ((i - (length - 1) / 2) / length) ** 2).
  voxel_centered_gaussian: Index i has the weight exp(-32 * ((i - floor(length / 2)) / length) ** 2).
  ramp: >-
    Index i has the weight r ** 2, where r = min(1, (min(i, length - 1 - i) + 0.5) / max(o, 0.5)), with o from
    `fewest_voxels`.
  step: >-
    Index i has the weight 1e-7 if min(i, length - 1 - i) + 0.5 < o / 2, and otherwise 1, with o from
    `fewest_voxels`.
  skipping: >-
    Divide the network grid into cells from index 0, whose length on each axis is min(patch, max(4,
    floor(patch / 4))). Double all lengths while the grid has over 2 ** 22 times the voxels of a cell. All cells
    start marked. If `body_threshold` is not null and channel 0 exceeds it anywhere, mark only the cells where
    it does, and the cells that lie between two of those along one axis. If `has_first_pass` is true, place
    patches by `even` with no overlap, and run those whose core intersects a marked cell, as in 7. Then mark only
    the cells in which the softmax of some patch's class logits is below 0.9 for class 0. On each axis, the
    core of a window is bounded by floor((start + neighbor's start + length) / 2), or by the grid where it has
    no neighbor. Finally, run the windows whose core, or whose full extent if `selection` is extent, intersects
    a marked cell. Exclude the voxels that none of them covers, and those whose cell is neither marked nor one of
    the 26 neighbors of a marked cell.
