"""A JPEG field gives what OpenCV would decode, and keeps the files that it is given."""

import cv2
import numpy as np
import pytest

import stepring as sr

HEIGHT, WIDTH = 37, 50
COLOUR = (HEIGHT, WIDTH, 3)


def image(seed, shape=COLOUR):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, *shape[2:]), dtype=np.uint8)
    return cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def jpeg(pixels, quality=90, *options):
    bgr = pixels[..., ::-1] if pixels.ndim == 3 else pixels
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality, *options])[1].tobytes()


def decoded(file):
    pixels = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_UNCHANGED)
    return pixels[..., ::-1] if pixels.ndim == 3 else pixels


def table(shape=COLOUR, **options):
    field = sr.Field(shape, "uint8", compression="jpeg", **options)
    return sr.create(None, sr.Schema.table({"camera": field}), 50)


def episodes(lanes=1, **options):
    camera = sr.Field(COLOUR, "uint8", compression="jpeg", **options)
    return sr.create(None, sr.Schema(camera, sr.Field((), "int64")), 100, lanes)


LAYOUTS = {
    "channels last": (COLOUR, lambda pixels: pixels),
    "channels first": (COLOUR, lambda pixels: pixels.transpose(2, 0, 1)),
    "grey": (COLOUR[:2], lambda pixels: pixels),
    "one channel last": (COLOUR[:2], lambda pixels: pixels[..., None]),
    "one channel first": (COLOUR[:2], lambda pixels: pixels[None]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("quality", [40, 90])
def test_pixels_come_back_as_from_opencv(layout, quality):
    shape, arrange = LAYOUTS[layout]
    images = [image(seed, shape) for seed in range(3)]
    buffer = table(arrange(images[0]).shape, quality=quality)
    buffer.writer().extend({"camera": [arrange(pixels) for pixels in images]})
    expected = [arrange(decoded(jpeg(pixels, quality))) for pixels in images]
    np.testing.assert_array_equal(buffer.read().camera, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_are_not_encoded_again(layout):
    shape, arrange = LAYOUTS[layout]
    files = [jpeg(image(seed, shape), 60 + seed) for seed in range(6)]
    files.append(jpeg(image(6, shape), 70, cv2.IMWRITE_JPEG_PROGRESSIVE, 1))
    buffer = table(arrange(image(0, shape)).shape, quality=5)
    with buffer.writer() as writer:
        writer.add({"camera": files[0]})
        writer.add({"camera": bytearray(files[1])})
        writer.add({"camera": np.frombuffer(files[2], np.uint8)})
        writer.extend({"camera": files[3:5]})
        writer.extend([{"camera": file} for file in files[5:]])
    np.testing.assert_array_equal(buffer.read().camera, [arrange(decoded(it)) for it in files])


def test_a_file_is_stored_byte_for_byte(tmp_path):
    field = sr.Field(COLOUR, "uint8", compression="jpeg")
    file, path = jpeg(image(0), 50), tmp_path / "buffer"
    with sr.create(path, sr.Schema.table({"camera": field}), 10) as buffer:
        buffer.writer().add({"camera": file})
        with open(path, "rb") as stored:
            assert file in stored.read(8 << 20)


def test_an_image_that_is_smaller_than_its_jpeg_keeps_its_pixels():
    pixels, buffer = image(0, (4, 4, 3)), table((4, 4, 3))
    with buffer.writer() as writer:
        writer.add({"camera": pixels})
        writer.add({"camera": jpeg(pixels)})
    np.testing.assert_array_equal(buffer.read().camera, [pixels, decoded(jpeg(pixels))])


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (jpeg(image(0, (WIDTH, HEIGHT, 3))), "height 50, width 37"),
        (jpeg(image(0, COLOUR[:2])), "and 1 channel"),
        (jpeg(image(0))[:-100], "a broken JPEG"),
        (jpeg(image(0))[:100], "a broken JPEG"),
        (cv2.imencode(".png", image(0))[1].tobytes(), "no JPEG"),
        (b"", "no JPEG"),
    ],
    ids=["turned", "grey", "cut", "cut in the header", "png", "empty"],
)
def test_a_bad_file_is_refused_and_nothing_is_written(file, cause):
    buffer, good = table(), jpeg(image(1))
    with buffer.writer() as writer:
        writer.add({"camera": good})
        message = (
            f'"camera" has .*{cause}.* at position 1; give a whole JPEG of height 37, width 50'
        )
        with pytest.raises(sr.SchemaError, match=message):
            writer.extend({"camera": [good, file]})
    np.testing.assert_array_equal(buffer.read().camera, [decoded(good)])


def test_too_many_files_are_refused():
    with pytest.raises(sr.SchemaError, match=r'"camera" has JPEGs in the shape \[2\]'):
        table().writer().add({"camera": [jpeg(image(0))] * 2})


@pytest.mark.parametrize("given", [lambda it: it, jpeg], ids=["pixels", "files"])
def test_whole_transitions_continue_their_episode(given):
    frames, buffer = [image(seed) for seed in range(7)], episodes(stack=2, join_axis=-1)
    stacks = [[given(it) for it in frames[at : at + 2]] for at in range(6)]
    flags = {"action": 0, "reward": 0, "terminated": False, "truncated": False}
    with buffer.writer() as writer:
        for at in range(5):
            writer.add({"obs": stacks[at], "next_obs": stacks[at + 1], **flags})
    steps, seen = buffer.read(), [decoded(jpeg(it)) for it in frames]
    joined = [np.concatenate(seen[at : at + 2], -1) for at in range(6)]
    assert steps.step.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_array_equal(steps.obs, joined[:-1])
    np.testing.assert_array_equal(steps.next_obs, joined[1:])


def test_the_zeros_before_an_episode_need_no_file():
    buffer, files = episodes(stack=3, pad="zero"), [jpeg(image(seed)) for seed in range(2)]
    with buffer.writer() as writer:
        writer.reset([b"", b"", files[0]])
        writer.step(0, [b"", *files], 0, False, False)
        with pytest.raises(sr.SchemaError, match="no JPEG at position 2"):
            writer.step(0, [*files, b""], 0, False, False)
    np.testing.assert_array_equal(
        buffer.read().next_obs[0], [np.zeros(COLOUR), *map(decoded, files)]
    )


def test_a_vector_writer_keeps_the_files_of_final_observations():
    files, buffer = [jpeg(image(seed)) for seed in range(7)], episodes(2, quality=5)
    with buffer.vector_writer(2, autoreset="same_step") as writer:
        writer.reset(files[:2])
        info = {"final_obs": [files[4], None], "_final_obs": np.array([True, False])}
        writer.step([0, 0], files[2:4], [0, 0], [True, False], [False, False], info)
        writer.step([0, 0], files[5:], [0, 0], [False, False], [False, False])
    steps = buffer.read()
    np.testing.assert_array_equal(steps.obs, [decoded(files[at]) for at in (0, 2, 1, 3)])
    np.testing.assert_array_equal(steps.next_obs, [decoded(files[at]) for at in (4, 5, 3, 6)])


def test_a_batch_that_threads_share_has_every_image_in_its_place():
    files, buffer = [jpeg(image(seed)) for seed in range(40)], table()
    ids = buffer.writer().extend({"camera": files})
    expected = np.array([decoded(file) for file in files])
    batch = buffer.sampler(seed=0).sample(100)
    np.testing.assert_array_equal(batch.camera, expected[np.searchsorted(ids, batch.id)])
    np.testing.assert_array_equal(buffer.get(batch.id).camera, batch.camera)
    np.testing.assert_array_equal(buffer.read().camera, expected)
