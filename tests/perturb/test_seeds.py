"""The images' seeds, against their definition."""

import hashlib
import json

from benchbench._perturb.seeds import seed_for, seeds_for


def test_seeds_are_fixed_and_keep_their_fields_apart():
    # printf '[0, "cat/1.jpg", "fog/3"]' | b2sum -l 64
    assert seed_for(0, "cat/1.jpg", "fog/3") == 0x7BE081B3C9ADC101 >> 1
    fields = [(0, "a", "b/1"), (1, "a", "b/1"), (0, "a/b", "1"), (0, "a", "b/2"), (0, "\udcff", "b/1")]
    assert len({seed_for(*each) for each in fields}) == len(fields)


def test_a_batchs_seeds_are_hashes_of_json_lists():
    images = ["cat/1.jpg", "", 'a "b" \\ c\n', "é/猫🐈.png", "\udcff", "long/" * 60]
    for seed, condition in [(0, "fog/3"), (-7, 'é"'), (2**70, "")]:
        texts = [json.dumps([seed, image, condition]).encode() for image in images]
        expected = [int(hashlib.blake2b(text, digest_size=8).hexdigest(), 16) // 2 for text in texts]
        assert seeds_for(seed, images, condition) == expected
    assert seeds_for(0, [], "fog/3") == []
