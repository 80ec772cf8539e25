"""The few latents that a run shows first."""

from hookline.analysis.highlights import Unlabelled, repeats_last


def test_latents_of_the_same_passages_give_way_to_others():
    found = [
        Unlabelled(number, 0.01, [("", token, "") for token in tokens])
        for number, tokens in enumerate(["abc", "cde", "xyz", "ab", "q"])
    ]
    assert [one.latent for one in repeats_last(found)] == [0, 2, 4, 1, 3]
