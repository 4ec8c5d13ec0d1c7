"""The seeds of a batch, against their definition."""

import hashlib
import json

from benchbench._perturb.seeds import seeds_for


def test_a_batchs_seeds_are_hashes_of_json_lists():
    images = ["cat/1.jpg", "", 'a "b" \\ c\n', "é/猫🐈.png", "\udcff", "long/" * 60]
    for seed, condition in [(0, "fog/3"), (-7, 'é"'), (2**70, "")]:
        texts = [json.dumps([seed, image, condition]).encode() for image in images]
        expected = [int(hashlib.blake2b(text, digest_size=8).hexdigest(), 16) // 2 for text in texts]
        assert seeds_for(seed, images, condition) == expected
    assert seeds_for(0, [], "fog/3") == []
