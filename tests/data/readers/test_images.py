from pathlib import Path

import pytest
from PIL import Image
from support import get_client_rows, load_test_population

from fedexp import UsageError


def write_image(path, mode="L", size=(4, 2), colour=51):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


def test_images_in_client_and_class_directories_are_labelled_and_validated(working_directory):
    for split in ("train", "test"):
        write_image(f"p/{split}/007/cat/a.PNG")
        write_image(f"p/{split}/7/dog/b.png", "I;16", colour=0x6666)
    Path("p/train/7/dog/._b.png").write_text("left by macOS")
    population = load_test_population("dataset=images dataset.path=p")
    assert population.encoder.class_names == ["cat", "dog"]
    actual = {
        client: (x.shape, round(float(x.max()), 3), *y)
        for client, (x, y) in get_client_rows(population).items()
    }
    assert actual == {"007": ((1, 2, 4, 1), 0.2, 0), "7": ((1, 2, 4, 1), 0.4, 1)}

    write_image("p/test/7/dog/c.png", "RGBA", colour=(0, 0, 0, 0))
    x, _ = get_client_rows(load_test_population("dataset=images dataset.path=p"), "test")["7"]
    assert x[1].min() == 1
    write_image("p/test/7/dog/d.jpg", "RGB", (9, 9))
    with pytest.raises(UsageError, match=r"d\.jpg is 9×9.*image_size"):
        load_test_population("dataset=images dataset.path=p")
    resized = load_test_population("dataset=images dataset.path=p dataset.image_size=[3,3]")
    assert resized.train.columns[0].shape == (2, 3, 3, 3)
    Path("p/test/7/dog/d.jpg").write_text("<html>")
    with pytest.raises(UsageError, match=r"d\.jpg is not an image"):
        load_test_population("dataset=images dataset.path=p")
    Image.new("F", (4, 2)).save("p/test/7/dog/d.jpg", "TIFF")
    with pytest.raises(UsageError, match="32-bit pixels"):
        load_test_population("dataset=images dataset.path=p")
    write_image("p/train/7/loose.png")
    with pytest.raises(UsageError, match=r"loose\.png is at the wrong depth"):
        load_test_population("dataset=images dataset.path=p")
