from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

from shuffledet.data.batches.augment import box_points, render, warp
from shuffledet.data.batches.cache import ImageCache
from shuffledet.data.batches.letterbox import GREY, load_picture
from shuffledet.data.batches.plan import Augmentation, Planner, canvas_shape, capacity, colour_matrices
from shuffledet.data.dataset import load_dataset

CPU = torch.device("cpu")
SEEDED = settings(max_examples=30, derandomize=True, deadline=None)
LOOKS = st.builds(
    Augmentation,
    shape=st.sampled_from([(64, 64), (64, 96), (128, 96)]),
    longest=st.floats(80, 160),
    mosaic=st.floats(0, 1),
    focus=st.floats(0, 1),
    zoom=st.floats(0, 0.5),
    shift=st.floats(0, 0.5),
    mirror=st.floats(0, 1),
    flipud=st.floats(0, 1),
)
BUSY = Augmentation((64, 64), 64, 1, 0.5, 0.4, 0.1, 0.5, 0.02, 0.5, 0.3)


@pytest.fixture(scope="module")
def samples(blobs):
    return load_dataset(blobs).splits["train"]


def planner(samples, seed=0, workers=0, keep=True, batch=4, **options):
    return Planner(ImageCache(samples, 80, CPU, workers, keep), batch, seed, masks=True, **options)


def batch_of(planner, step, augmentation=BUSY):
    return render(planner.plan(step, augmentation), augmentation.shape)


@SEEDED
@given(LOOKS, st.integers(0, 1000))
def test_the_warp_matches_grid_sample_tile_by_tile(samples, augmentation, step):
    source = planner(samples)
    plan, (images, *_) = source.plan(step, augmentation), source.images(step, augmentation)
    y, x = torch.meshgrid(*(torch.arange(side) + 0.5 for side in augmentation.shape), indexing="ij")
    for slot, found in enumerate(warp(plan, augmentation.shape).permute(0, 3, 1, 2)[:, :3]):
        tiles = (x >= plan.seams[slot, 0]) + 2 * (y >= plan.seams[slot, 1])
        for tile in tiles.unique():
            picture = load_picture(samples[images[slot, tile]].file, 80).pixels.permute(2, 0, 1)[None].float()
            first, last = plan.tile_frames[slot, tile].view(2, 2)
            grid = 2 * (torch.stack([x, y], dim=2) - first) / (last - first) - 1
            wanted = F.grid_sample(picture - GREY, grid[None], align_corners=False)[0] + GREY
            assert (found - wanted)[:, tiles == tile].abs().max() <= 2.5


@SEEDED
@given(LOOKS, st.integers(0, 1000))
def test_labels_stay_on_their_pixels(samples, augmentation, step):
    batch = batch_of(planner(samples), step, augmentation)
    objects = zip(batch.owners, batch.classes, batch.boxes, batch.masks, box_points(batch.boxes), strict=True)
    for owner, index, box, mask, points in list(objects)[: batch.valid.sum()]:
        image = batch.images[owner]
        coloured = (image[index] - image[1 - index] > 0.3).float()
        seen = coloured[points[:, 1].long(), points[:, 0].long()]
        assert (seen - mask).abs().mean() < 0.2
        # The box fits what is visible: the object comes close to each of its four sides.
        left, top, right, bottom = box.round().int().tolist()
        rows, columns = coloured[top:bottom, left:right].nonzero().unbind(1)
        assert (
            max(rows.min(), columns.min(), bottom - top - 1 - rows.max(), right - left - 1 - columns.max())
            <= 4
        )


def test_batches_depend_on_the_seed_and_the_step_alone(samples):
    first, streamed = planner(samples), planner(samples, workers=2, keep=False)
    for step in (0, 1, 9):
        batch_of(streamed, step + 20)
        assert all(map(torch.equal, batch_of(first, step)[:6], batch_of(streamed, step)))
    assert not torch.equal(batch_of(first, 0).images, batch_of(planner(samples, seed=1), 0).images)


def test_ranks_share_out_the_batch_of_one_process(samples):
    whole, share = batch_of(planner(samples), 3), batch_of(planner(samples, share=slice(1, None, 2)), 3)
    assert torch.equal(whole.images[1::2], share.images)
    assert torch.equal(whole.boxes[whole.valid & (whole.owners % 2 == 1)], share.boxes[share.valid])


def test_an_epoch_shows_every_image_in_full_batches(samples):
    source = planner(samples[:9], batch=8)
    leaders = np.concatenate([source.images(step, BUSY)[0][:, 0] for step in range(source.steps_per_epoch)])
    assert len(leaders) == 16 and set(leaders) == set(range(9))


def test_with_no_augmentation_an_image_comes_through_unchanged(samples):
    augmentation = Augmentation((64, 80), 80)
    batch = batch_of(planner(samples[1:2], batch=1), 0, augmentation)
    assert np.array_equal((batch.images[0].permute(1, 2, 0) * 255).round(), Image.open(samples[1].file))
    assert batch.boxes[batch.valid].numpy() == pytest.approx(samples[1].boxes, abs=1e-4)


def test_a_vertical_flip_turns_the_pixels_boxes_masks_and_ignored_regions(samples):
    wedge = [np.array([[10.0, 4], [40, 4], [10, 30]])]
    boxes, ignored = np.array([[10.0, 4, 40, 30], [50, 2, 70, 12]]), np.array([False, True])
    source = planner([replace(samples[1], boxes=boxes, ignored=ignored, outlines=[wedge, None])], batch=1)
    upright, turned = (batch_of(source, 0, Augmentation((64, 80), 80, flipud=chance)) for chance in (0, 1))
    assert torch.equal(turned.images, upright.images.flip(2))
    assert turned.boxes[0].tolist() == pytest.approx([10, 34, 40, 60])
    assert turned.ignored[0, 2:].tolist() == pytest.approx([50, 52, 70, 62])
    before, after = (batch.masks[0].view(20, 20) for batch in (upright, turned))
    assert torch.allclose(after, before.flip(0), atol=1e-3) and (after - before).abs().mean() > 0.3


def test_vertical_flips_leave_the_other_draws_alone(samples):
    source = planner(samples, batch=64)
    plain, flipped = (source.plan(0, replace(BUSY, flipud=chance)) for chance in (0, 0.25))
    assert torch.equal(plain.colours, flipped.colours)
    assert torch.equal(plain.tile_frames[..., ::2], flipped.tile_frames[..., ::2])
    shares = [
        (plan.tile_frames[..., 1] > plan.tile_frames[..., 3]).float().mean() for plan in (plain, flipped)
    ]
    assert shares == [0, pytest.approx(0.25, abs=0.08)]


def test_colour_changes_keep_grey_grey():
    (matrix,) = colour_matrices(np.array([0.1]), np.array([0.5]), np.array([0.2]))
    assert matrix @ np.ones(3) == pytest.approx([1.2] * 3)
    (drained,) = colour_matrices(np.zeros(1), -np.ones(1), np.zeros(1))
    assert drained @ [1, 0, 0] == pytest.approx([0.299] * 3)


def test_capacities_and_canvas(samples):
    assert [capacity(n) for n in (0, 16, 17, 25, 33, 2000)] == [16, 16, 24, 32, 48, 2048]
    assert canvas_shape(samples, 320, 32) == (256, 320)


def test_focus_shows_objects_and_favours_rare_classes(samples):
    lopsided = [
        replace(sample, classes=np.full_like(sample.classes, n < 2)) for n, sample in enumerate(samples)
    ]
    source = planner(lopsided, batch=64)
    plain, focused = (source.plan(0, Augmentation((64, 64), 80, mosaic=1, focus=focus)) for focus in (0, 1))
    assert focused.valid.sum() > max(3 * 64, plain.valid.sum())
    assert focused.classes[focused.valid].float().mean() > 2 * plain.classes[plain.valid].float().mean()
