import sepdask as sd


def test_the_public_names_are_those_that_can_be_imported():
    assert {*sd._HOMES, "__version__"} == set(sd.__all__)
    for name, home in sd._HOMES.items():
        assert getattr(sd, name).__module__ == f"sepdask.{home}"
